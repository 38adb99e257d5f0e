"""Mistakes that caches make, put into ours. The proofs have to catch each by its own symptom."""

from lifeguard._serving.cache.entry import Entry


def counts_an_entry_only_until_it_is_closed(monkeypatch):
    real = Entry.is_destroyed.fget
    monkeypatch.setattr(Entry, "is_destroyed", property(lambda e: e.is_retired or real(e)))
    return "over the budget"


def closes_an_entry_that_is_leased(monkeypatch):
    real = Entry.retire
    monkeypatch.setattr(Entry, "retire", lambda entry: (entry.close_contents(), real(entry)))
    return "closed under a lease"


def keeps_the_room_of_a_failed_load(monkeypatch):
    real = Entry.is_destroyed.fget
    monkeypatch.setattr(Entry, "is_destroyed", property(lambda e: e.error is None and real(e)))
    return "room was lost"


MUTANTS = [
    counts_an_entry_only_until_it_is_closed,
    closes_an_entry_that_is_leased,
    keeps_the_room_of_a_failed_load,
]

"""Mistakes that caches make, put into ours. The proofs have to catch each by its own symptom."""

from lifeguard._serving.cache.entry import Entry


def counts_an_entry_only_until_it_is_closed(monkeypatch):
    real = Entry.is_destroyed
    monkeypatch.setattr(Entry, "is_destroyed", lambda entry: entry.is_closed or real(entry))
    return "over the budget"


def closes_an_entry_that_is_leased(monkeypatch):
    monkeypatch.setattr("lifeguard._serving.cache.entry.make_version", lambda handle: None)
    return "closed under a lease"


def keeps_the_room_of_a_failed_load(monkeypatch):
    real = Entry.is_destroyed
    monkeypatch.setattr(Entry, "is_destroyed", lambda entry: entry.is_loaded and real(entry))
    return "room was lost"


MUTANTS = [
    counts_an_entry_only_until_it_is_closed,
    closes_an_entry_that_is_leased,
    keeps_the_room_of_a_failed_load,
]

import gc
import weakref

import pytest

from lifeguard import ClosedError, Handle, Scope, StatusKind
from tests.callers import Call


class Thing:
    pass


def test_an_older_handle_may_need_a_newer_one(gone):
    with Scope() as scope:
        older, newer = gone("older", owner=scope), gone("newer", owner=scope)
        older.need("source", newer)
    assert gone == ["older", "newer"]


def test_a_replaced_need_goes_when_the_current_leases_end(gone):
    with gone("context") as context, gone("second") as second:
        with gone("first") as first:
            context.need("source", first)
        with Call(context):
            context.need("source", second)
            assert gone == []
        assert gone == ["first"]
        context.need("source", None)
    assert gone == ["first", "second", "context"]


def test_each_key_is_an_edge_of_its_own(gone):
    with gone("user") as user:
        with gone("need") as need:
            user.need(1, need)
            user.need(2, need)
            user.need(2, need)
        user.need(1, None)
        assert gone == []
        user.need(2, None)
        assert gone == ["need"]


def test_a_refused_need_changes_nothing(gone):
    with gone("closed") as closed:
        pass
    with gone("a") as a, gone("b", owner=a) as b, gone("c", needs=[b]) as c, a.share() as share:
        for other in a, c, share:
            with pytest.raises(ValueError, match="cycle"):
                a.need("key", other)
        with pytest.raises(ClosedError, match="'closed' is closed"):
            a.need("key", closed)
        with pytest.raises(ClosedError, match="'closed' is closed"):
            closed.need("key", a)
        with pytest.raises(TypeError):
            a.need([], c)
    assert gone == ["closed", "c", "b", "a"]


def test_a_transferred_handle_lives_and_dies_with_its_new_owner(gone):
    node, parent = gone("node"), gone("parent")
    child = gone("child", owner=node)
    node.transfer(to=parent)
    with node.lease(), child.lease():
        parent.close()
        assert (node.closed, node.destroyed, gone) == (True, False, [])
    assert (node.destroyed, gone) == (True, ["child", "parent"])


@pytest.mark.parametrize("end", ["close", "drop"])
def test_what_it_keeps_and_needs_outlasts_the_new_owner(end, gone):
    seen, buffer = [], Thing()
    alive = weakref.ref(buffer)
    with Handle(1, lambda _: seen.extend([alive() is not None, *gone])) as parent:
        with gone("need") as need, gone("later") as later:
            node = gone("node", needs=[need])
            node.transfer(to=parent)
            node.keep("buffer", buffer)
            node.need("key", later)
        if end == "close":
            node.close()
        del node, buffer
        gc.collect()
    assert (seen, sorted(gone), alive()) == ([True], ["later", "need"], None)


def test_a_transfer_lets_the_former_owner_go(gone):
    with gone("second") as second:
        node = gone("node", owner=gone("first", warn=False))
        assert gone == []
        node.transfer(to=second)
        assert gone == ["first"]
        with node.lease() as value:
            assert value == "node"
    assert gone == ["first", "second"]


def test_a_transferred_handles_status_is_still_freed(gone):
    kind = StatusKind(lambda: "status", gone.append, print)
    with gone("parent") as parent:
        Handle(1, pytest.fail, status=kind).transfer(to=parent)
    assert gone == ["status", "parent"]


def test_a_refused_transfer_changes_nothing(gone):
    with gone("closed") as closed:
        pass
    with gone("a") as a, gone("b", owner=a) as b:
        for to, error in [(a, ValueError), (b, ValueError), (closed, ClosedError), (3, TypeError)]:
            with pytest.raises(error):
                a.transfer(to=to)
        with pytest.raises(ClosedError):
            closed.transfer(to=a)
    assert gone == ["closed", "b", "a"]


def test_cancel_reaches_what_is_owned_only_if_asked(gone):
    with gone("a") as a, gone("b", owner=a) as b, gone("c", needs=[a]) as c:
        leases = [each.lease() for each in (a, b, c)]
        a.cancel()
        assert [lease.cancelled for lease in leases] == [True, False, False]
        a.cancel(owned=True)
        assert [lease.cancelled for lease in leases] == [True, True, False]
        for lease in leases:
            lease.release()


def test_a_scope_may_give_up_a_need(gone):
    with Scope() as scope:
        with gone("need") as need:
            scope.need("key", need)
        scope.need("key", None)
        assert gone == ["need"]


def test_a_need_that_the_new_owner_owns_lasts_until_that_closes(gone):
    with gone("document") as document:
        with gone("font", owner=document) as font, gone("text", needs=[font]) as text:
            text.transfer(to=document)
        assert gone == []
    assert gone == ["font", "document"]


def test_a_need_may_follow_its_user_to_the_new_owner(gone):
    with gone("document") as document:
        font = gone("font")
        gone("text", needs=[font]).transfer(to=document)
        font.transfer(to=document)
    assert (gone, font.destroyed) == (["document"], True)


def test_a_need_added_after_the_transfer_may_follow_too(gone):
    with gone("document") as document, gone("text") as text, gone("font") as font:
        text.transfer(to=document)
        text.need("font", font)
        font.transfer(to=document)
    assert gone == ["document"]


def test_a_need_of_several_may_follow_them_during_a_call(gone):
    with gone("document") as document, gone("font") as font, document.lease():
        for _ in range(2):
            gone("text", needs=[font]).transfer(to=document)
        font.transfer(to=document)
    assert gone == ["document"]


def test_a_refused_transfer_of_a_need_leaves_it_with_the_heir(gone):
    with gone("document") as document, gone("font") as font, gone("text", needs=[font]) as text:
        text.transfer(to=document)
        with pytest.raises(ValueError, match="cycle"):
            font.transfer(to=text)
    assert gone == ["document", "font"]


@pytest.mark.parametrize("first", ["font", "text"])
@pytest.mark.parametrize("mover", ["font", "page"])
def test_a_need_that_leaves_the_heir_again_still_outlasts_it(mover, first, gone):
    with gone("document") as document, gone("other") as other:
        page, font = gone("page"), gone("font")
        page.transfer(to=document)
        moves = [(font, page), (text := gone("text", needs=[font]), document)]
        for handle, to in moves if first == "font" else moves[::-1]:
            handle.transfer(to=to)
        text.close()
        (font if mover == "font" else page).transfer(to=other)
    assert gone == ["document", "other"]


def test_a_dropped_heir_goes_with_a_need_that_it_has_taken_over(gone):
    document, font = gone("document", warn=False), gone("font")
    font.transfer(to=document)
    gone("text", needs=[font]).transfer(to=document)
    del document, font
    assert gone == ["document"]


def test_an_object_replaced_after_a_transfer_outlives_calls_on_the_new_owner(gone):
    with gone("document") as document, gone("text") as text:
        text.transfer(to=document)
        text.keep("buffer", old := Thing())
        alive = weakref.ref(old)
        del old
        with Call(document):
            text.keep("buffer", Thing())
            assert alive() is not None
        assert alive() is None


def test_what_is_kept_follows_a_chain_of_transfers(gone):
    seen, buffer = [], Thing()
    alive = weakref.ref(buffer)
    with Handle(1, lambda _: seen.extend([alive() is not None, *gone])) as root:
        with gone("middle") as middle, gone("leaf") as leaf, gone("need") as need:
            leaf.transfer(to=middle)
            leaf.keep("buffer", buffer)
            leaf.need("key", need)
            middle.transfer(to=root)
        del buffer
    assert (seen, gone, alive()) == ([True], ["need"], None)


def test_a_former_recipient_gives_up_the_needs_of_what_has_left_it(gone):
    with Scope() as scope:
        former, new, node = (gone(name, owner=scope) for name in ("former", "new", "node"))
        node.need("a", new)
        node.transfer(to=former)
        node.need("b", former)
        node.transfer(to=new)  # which frees the node, and that needs the former
    assert gone == ["new", "former"]


def test_a_former_recipient_keeps_a_need_that_another_gift_shares(gone):
    need, former, new = gone("need"), gone("former"), gone("new")
    stays, leaves = gone("stays", needs=[need]), gone("leaves", needs=[need])
    stays.transfer(to=former), leaves.transfer(to=former), stays.close()
    leaves.transfer(to=new)
    need.close(), new.close()
    assert gone == ["new"]
    former.close()
    assert gone == ["new", "former", "need"]

import json
import shutil
import subprocess
import sys
import threading
import weakref
from xml.etree import ElementTree

import pytest

from lifeguard import Scope
from lifeguard.audit import Snapshot, no_leaks, snapshot
from tests.audit.leaks import handle, source, summary
from tests.waiting import LIMIT, in_thread

AWKWARD = 'a"b\n- open: \\N &lt; <b> \x1b[2J \udc80 é\\'


@pytest.fixture
def new():
    """Takes a snapshot without the handles that the rest of the suite has open."""
    earlier = {entry.id for entry in snapshot().handles}
    return lambda: Snapshot(tuple(e for e in snapshot().handles if e.id not in earlier))


@pytest.fixture
def graph(keep, new):
    library = handle("library")
    app = keep(Scope("app"))
    handle("query", owner=handle("db", owner=app, needs=[library]), warn=False).close()
    library.close()
    return new()


def test_it_lists_open_and_undestroyed_handles(graph):
    assert summary(graph.handles) == ["closed library", "open app", "open db"]
    library, app, db = graph.handles
    assert (db.owner, db.owner_id, db.needs) == ("app", app.id, (library.id,))
    assert (app.owner, app.owner_id) == (None, None)


def test_the_tree_puts_each_handle_under_its_owner(graph):
    assert [line for line in graph.tree().splitlines() if "- " in line] == [
        "- closed but not destroyed: 'library', held by its dependant 'db'",
        "- open: 'app'",
        "    - open: 'db'",
    ]


def test_the_json_has_a_version(graph):
    document = json.loads(graph.to_json())
    assert document["version"] == 1
    library, app, db = document["handles"]
    assert (db["name"], db["owner_id"], db["needs"]) == ("db", app["id"], [library["id"]])
    assert library["held_by"] == ["its dependant 'db'"]


def test_the_graph_has_both_kinds_of_edge(graph):
    library, app, db = (f"handle{entry.id}" for entry in graph.handles)
    assert f"{db} -> {app};" in graph.to_dot()
    assert f"{db} -> {library} [style=dashed];" in graph.to_dot()


def test_under_an_audit_it_has_the_lines(new):
    with no_leaks(), Scope("app"):
        [entry] = new().handles
    assert source(entry.where) == 'with no_leaks(), Scope("app"):'


def test_it_keeps_no_handle_alive(new):
    db = handle("db", warn=False)
    ref, taken = weakref.ref(db), new()
    del db
    assert ref() is None
    assert summary(taken.handles) == ["open db"]


def test_an_awkward_name_stays_text(keep, new):
    keep(handle(AWKWARD))
    taken = new()
    assert taken.tree().splitlines()[0] == f"- open: {AWKWARD!r}"
    assert json.loads(taken.to_json().encode())["handles"][0]["name"] == AWKWARD
    assert r'label="a\"b\\n- open: \\N &amp;lt; <b> \\x1b[2J \\udc80 é\\\nopen' in taken.to_dot()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_an_awkward_name_as_it_is(keep, new):
    keep(handle("child", owner=keep(handle(AWKWARD))))
    drawn = subprocess.run(
        ["dot", "-Tsvg"], input=new().to_dot().encode(), capture_output=True, check=True
    )
    texts = [text.text for text in ElementTree.fromstring(drawn.stdout).findall(".//{*}text")]
    assert r'a"b\n- open: \N &lt; <b> \x1b[2J \udc80 é' + "\\" in texts


def test_it_is_whole_while_other_threads_work():
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            with handle("need") as need, Scope("scope") as scope:
                handle("child", owner=scope, needs=[need]).share(owner=scope).lease().release()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    workers = [in_thread(churn) for _ in range(3)]
    try:
        edges = 0
        while edges < 300 and not any(worker.done() for worker in workers):
            taken = snapshot()
            ids = {entry.id for entry in taken.handles} | {None}
            for entry in taken.handles:
                assert {entry.owner_id, *entry.needs} <= ids
                edges += len(entry.needs)
            assert taken.tree().count("- ") >= len(taken.handles)
    finally:
        stop.set()
        sys.setswitchinterval(interval)
    for worker in workers:
        worker.result(LIMIT)

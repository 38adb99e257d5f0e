from tests.binding.conftest import needs_library
from tests.children import run, run_clean

pytestmark = needs_library("xml2")

PRELUDE = """
    import gc, random, threading
    import lifeguard
    from tests.binding.bindings.libxml2 import Document, c, ffi, library
    freed = []
    c.xmlDeregisterNodeDefault(library.callback(ffi.typeof("void (*)(Node *)"), freed.append))
"""


def test_an_element_is_freed_once_by_its_new_parent():
    code = """
    with Document("<root/>") as document:
        branch, leaf = document.element("branch"), document.element("leaf")
        branch.append(leaf)
        document.root.append(branch)
        print(document.root, leaf)
    print(len(freed), leaf.handle.closed)
    """
    assert run_clean(PRELUDE + code) == ["<root><branch><leaf/></branch></root> <leaf/>", "4 True"]


def test_control_it_is_freed_twice_without_transfer():
    code = """
    with Document("<root/>") as document:
        leaf = document.element("leaf")
        c.xmlAddChild(document.root, leaf)
    """
    assert run(PRELUDE + code).returncode < 0


def test_a_subtree_outlives_the_document_that_it_came_from():
    code = """
    with Document("<new/>") as new:
        with Document("<old><a><b/></a><c/></old>") as old:
            a, stays = old.root.children
            new.root.append(a)
        [b] = a.children
        print(new.root, b, stays.handle.closed)
    print(b.handle.closed, len(freed))
    """
    assert run_clean(PRELUDE + code) == ["<new><a><b/></a></new> <b/> True", "True 7"]


def test_a_removed_subtree_is_freed_when_it_is_dropped():
    code = """
    with Document("<root><a><b/></a></root>") as document:
        b = document.root.children[0].children[0]
        b.parent.remove()
        gc.collect()
        print(document.root, b.parent, len(freed))
        del b
        gc.collect()
        print(len(freed))
    """
    assert run_clean(PRELUDE + code) == ["<root/> <a><b/></a> 0", "3"]


def test_a_cycle_is_refused_and_changes_nothing():
    code = """
    with Document("<root><a><b/></a></root>") as document:
        [a] = document.root.children
        for parent in a, a.children[0]:
            try:
                parent.append(a)
            except ValueError:
                print(document.root)
    """
    assert run_clean(PRELUDE + code) == ["<root><a><b/></a></root>"] * 2


def test_closing_documents_while_threads_move_elements_between_them():
    code = """
    def shuffle(seed):
        choose = random.Random(seed).choice
        while not documents[-1].closed:
            try:
                choose(elements + [each.root for each in documents]).append(choose(elements))
                str(choose(elements))
                moves.release()
            except (lifeguard.ClosedError, ValueError):
                pass

    for turn in range(20):
        documents = [Document("<r><a/><b/><c/><d/></r>") for _ in range(3)]
        elements = [element for each in documents for element in each.root.children]
        moves = threading.Semaphore(0)
        threads = [threading.Thread(target=shuffle, args=[3 * turn + n]) for n in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(10):
            moves.acquire()
        for document in documents:
            document.close()
        for thread in threads:
            thread.join()
        assert all(each.handle.destroyed for each in documents)
        assert all(element.handle.closed for element in elements)
    """
    assert run_clean(PRELUDE + code) == []

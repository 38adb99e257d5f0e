"""XML elements that move between parents and documents, through cffi.

libxml2 frees an element with its parent. So the handles' owners mirror the tree, and only an
element that has no parent has a destructor of its own.
"""

from ctypes.util import find_library

import cffi

import lifeguard

ffi = cffi.FFI()
ffi.cdef("""
    typedef struct Node Node;
    typedef struct Doc Doc;
    Doc *xmlReadDoc(const char *text, const char *url, const char *encoding, int options);
    void xmlFreeDoc(Doc *);
    Node *xmlDocGetRootElement(Doc *);
    Node *xmlNewDocNode(Doc *, void *namespace, const char *name, const char *content);
    void xmlFreeNode(Node *);
    Node *xmlFirstElementChild(Node *);
    Node *xmlNextElementSibling(Node *);
    Node *xmlAddChild(Node *parent, Node *child);
    void xmlUnlinkNode(Node *);
    int xmlDOMWrapAdoptNode(void *, Doc *from, Node *, Doc *to, Node *parent, int options);
    void *xmlDeregisterNodeDefault(void (*on_free)(Node *));
    void *xmlBufferCreate(void);
    void xmlBufferFree(void *);
    const char *xmlBufferContent(void *);
    int xmlNodeDump(void *buffer, Doc *, Node *, int level, int format);
""")
library = lifeguard.Library.from_cffi(ffi, find_library("xml2") or "libxml2.so.2")
c = library.functions

LOCK = lifeguard.Lock()  # a move changes two documents


class Document(lifeguard.Closeable):
    def __init__(self, text):
        pointer = c.xmlReadDoc(text.encode(), ffi.NULL, b"utf-8", 0)
        self.handle = lifeguard.Handle(pointer, c.xmlFreeDoc, name="document", lock=LOCK)
        self.root = Element(self, c.xmlDocGetRootElement(self), None, self)

    def element(self, name):
        """A new element with no parent. Its name is stored in this document, which so owns it."""
        with self.handle.lease() as document:
            pointer = c.xmlNewDocNode(document, ffi.NULL, name.encode(), ffi.NULL)
            return Element(self, pointer, c.xmlFreeNode, self)


class Element:
    def __init__(self, document, pointer, destroy, owner):
        self.document, self.parent, self.children = document, None, []
        self.handle = lifeguard.Handle(
            pointer, destroy, name="element", owner=owner, lock=LOCK, warn=False
        )
        child = c.xmlFirstElementChild(self)
        while child:
            self._note_child(Element(document, child, None, self))
            child = c.xmlNextElementSibling(child)

    def append(self, child):
        """Move `child` here from wherever it is, in this document or another."""
        with (
            self.handle.lease() as parent,
            child.handle.lease() as node,
            child.document.handle.lease() as source,
            self.document.handle.lease() as target,
        ):
            if child is child.document.root:
                raise ValueError("a document's root cannot be moved")
            child.handle.transfer(to=self)  # first, as it refuses a cycle
            c.xmlUnlinkNode(node)
            if source != target:
                c.xmlDOMWrapAdoptNode(ffi.NULL, source, node, target, parent, 0)
            c.xmlAddChild(parent, node)
            self._note_child(child)

    def remove(self):
        """Leave the tree for a parent that nothing else refers to, and be freed with that."""
        self.document.element("removed").append(self)

    def _note_child(self, child):
        if child.parent is not None:
            child.parent.children.remove(child)
        child.parent = self
        self.children.append(child)
        moved = [child] if child.document is not self.document else []
        for element in moved:
            element.document = self.document
            moved += element.children

    def __str__(self):
        with lifeguard.Handle(c.xmlBufferCreate(), c.xmlBufferFree) as buffer:
            c.xmlNodeDump(buffer, ffi.NULL, self, 0, 0)
            return ffi.string(c.xmlBufferContent(buffer)).decode()

"""What differs by system, Python version or gevent, and every thread that lifeguard starts.

Nothing here knows of handles, and nothing takes a lock: a signal handler or a finalizer could
re-enter it, and Ctrl-C or a fork could leave it held. Each protocol is built from single operations
on a dict, list or deque, which are atomic with or without a GIL.

    interrupts   steps that Ctrl-C cannot leave half done
    threads      the cache of threads; `lanes` limits how many one kind of work may have
    timer        alarms
    waiter       sleeping as a thread, a greenlet or a task; `loops` tells which is running
    stacks       looking at other threads; `os_threads` tells when one is really gone
    heap         giving freed memory back to the system
    mappings     which shared libraries are loaded
    stdlib       the standard library's private names, and its threads without gevent
"""

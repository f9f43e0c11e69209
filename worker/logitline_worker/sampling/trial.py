"""Compile the grammar on stdin, as a process that may be killed for taking too much time or stack.

llguidance limits neither: a long chain of `$ref`s overflows the stack, and many properties take minutes.
"""

import resource
import sys
import threading

from llguidance import LLMatcher

_CPU_SECONDS = 3
_STACK_BYTES = 4 << 20  # half of what the worker's own threads have

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=(sys.stdin.read(),)).start()

"""The pool of KV pages, which is also the prefix cache.

Pages form a tree under each root: a page's parent is the page before it, and siblings are sorted by
their tokens. A lookup compares tokens, so there are no hashes to collide.

A page that is in use holds its parent. So a sequence holds a whole cached prefix through its last page.
Taking or giving up a prefix that others use too costs the same at any length.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from logitline_protocol.lines import Scores
from logitline_worker.backends.interface import PageCopy
from logitline_worker.graph.state import PAGE_SIZE, pages_for

_tokens_of = attrgetter("tokens")


class Root(NamedTuple):
    """Sequences share what they computed only if they have the same."""

    salt: str = ""
    adapter: str = ""  # its digest


class KeptScores(NamedTuple):
    """A position's prompt logprobs, which hold only for the same question and next token."""

    question: object
    next_token: int
    scores: Scores


@dataclass(eq=False, slots=True)
class Page:
    number: int
    users: int = 1  # the sequences that hold it, and its children that are in use
    parent: "Page | Root | None" = None  # the root for a first page; None while outside the tree
    tokens: tuple[int, ...] = ()
    kept: dict[int, KeptScores] = field(default_factory=dict)  # by offset


class Claim(NamedTuple):
    pages: list[Page]
    cached: int  # positions that need no computing, once `copy` is done
    copy: PageCopy | None
    matched: list[Page]  # where those positions were found
    inherited: int  # the first so many pages are held only through the next


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        # A stack, so that memory which was never needed is never touched.
        self.free = list(reversed(range(total)))
        # Oldest first. A page comes before its parent, so eviction takes only leaves.
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._children: dict[Page | Root, list[Page]] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self._idle)

    def allocate(self) -> Page:
        if not self.free:
            self._evict()
        return Page(self.free.pop())

    def claim(self, ids: list[int], root: Root, spare: int, known: Sequence[Page] = ()) -> Claim | None:
        """Pages for all of `ids`, cached where possible; None unless `spare` pages would be left."""
        pages, partial, shared = self.match(ids, root, known)
        needed = pages_for(len(ids)) - bisect_left(pages, True, key=lambda page: not page.users)
        if needed + spare > self.available:
            return None
        cached = len(pages) * PAGE_SIZE + shared
        matched = [*pages, partial] if partial else pages.copy()
        inherited = max(len(pages) - 1, 0)
        if partial and not partial.users and shared == len(partial.tokens):
            # Nobody else will extend it, so it can be continued in place.
            pages.append(partial)
            partial = None
        for page in pages[inherited:]:
            self._use(page)
        copy = None
        if partial:
            target = self.allocate()
            target.kept = {offset: kept for offset, kept in partial.kept.items() if offset < shared}
            copy = PageCopy(partial.number, target.number, shared)
            pages.append(target)
        pages += [self.allocate() for _ in range(pages_for(len(ids)) - len(pages))]
        return Claim(pages, cached, copy, matched, inherited)

    def publish(self, page: Page, parent: Page | Root, tokens: tuple[int, ...]) -> Page:
        """Offer a page's computed positions to others. Returns the page to use in its place."""
        if page.tokens == tokens:
            return page
        self._unlink(page)
        twin, shared = self._closest(parent, tokens)
        if twin is None or shared < len(tokens):
            page.parent, page.tokens = parent, tokens
            self._use(parent)
            insort(self._children.setdefault(parent, []), page, key=_tokens_of)
            return page
        twin.kept |= page.kept
        if shared < PAGE_SIZE:
            return page
        # Equal ids give equal bits, so one of the two full pages is enough.
        self._use(twin)
        self._let_go(page)
        return twin

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):
            self._let_go(page)

    def flush(self) -> None:
        while self._idle:
            self._evict()
        self.free.sort(reverse=True)

    def match(
        self, ids: list[int], root: Root, known: Sequence[Page] = ()
    ) -> tuple[list[Page], Page | None, int]:
        """The full pages that start `ids`, then the page that shares most of the next and how much.

        `known` are full pages that once started them. Those that have been evicted since are its last.
        """
        pages = list(known[: bisect_left(known, True, key=lambda page: page.parent is None)])
        for start in range(len(pages) * PAGE_SIZE, len(ids), PAGE_SIZE):
            page, shared = self._closest(pages[-1] if pages else root, tuple(ids[start : start + PAGE_SIZE]))
            if page is None or shared < PAGE_SIZE:
                return pages, page, shared
            pages.append(page)
        return pages, None, 0

    def _closest(self, parent: Page | Root, tokens: tuple[int, ...]) -> tuple[Page | None, int]:
        siblings = self._children.get(parent, [])
        index = bisect_left(siblings, tokens, key=_tokens_of)
        if index < len(siblings) and siblings[index].tokens == tokens:
            return siblings[index], len(tokens)
        best, longest = None, 0
        for page in siblings[max(index - 1, 0) : index + 1]:
            if (shared := common_length(page.tokens, tokens)) > longest:
                best, longest = page, shared
        return best, longest

    def _use(self, page: Page | Root | None) -> None:
        while type(page) is Page:
            page.users += 1
            if page.users > 1:
                return
            del self._idle[page]
            page = page.parent

    def _let_go(self, page: Page | Root | None) -> None:
        while type(page) is Page:
            page.users -= 1
            if page.users:
                return
            if page.parent is None:
                self.free.append(page.number)
            else:
                self._idle[page] = None
            page = page.parent

    def _unlink(self, page: Page) -> None:
        if page.parent is None:
            return
        siblings = self._children[page.parent]
        del siblings[bisect_left(siblings, page.tokens, key=_tokens_of)]
        if not siblings:
            del self._children[page.parent]
        if page.users:
            self._let_go(page.parent)
        page.parent, page.tokens = None, ()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        self._unlink(page)
        self.free.append(page.number)

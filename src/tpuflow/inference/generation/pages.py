"""Hands out the pages of a KV cache, and finds those that already hold a prompt's prefix."""

import collections
import itertools

from tpuflow.parallel.paged_attention import SPARE_PAGE

# The number of all that comes before a page, and the page's own tokens. Unlike a hash, it cannot
# take one prefix for another.
Content = tuple[int, tuple[int, ...]]


class Pages:
    """A page that nobody uses keeps its content until it is needed, the longest unused first."""

    def __init__(self, count: int, size: int) -> None:
        self._size, self._users = size, [0] * count
        self._free = collections.OrderedDict.fromkeys(range(SPARE_PAGE + 1, count))
        self._found: dict[Content, tuple[int, int]] = {}  # the page, and the prefix's number
        self._contents: dict[int, Content] = {}
        self._numbers = itertools.count(1)

    @property
    def free(self) -> int:
        return len(self._free)

    def for_prompt(self, tokens: list[int], spare: int) -> tuple[list[int], int] | None:
        """Return its pages, and how many of the first are shared. Nothing, unless `spare` are left.

        The last token is read by a decode step, so its page is never shared. The caller must fill
        the others before those of any later prompt.
        """
        size, prefix, pages = self._size, 0, list[int]()
        full = [tuple(tokens[at - size : at]) for at in range(size, len(tokens), size)]
        while len(pages) < len(full) and (known := self._found.get((prefix, full[len(pages)]))):
            pages.append(known[0])
            prefix = known[1]
        shared = len(pages)
        if len(full) + 1 - sum(page not in self._free for page in pages) + spare > self.free:
            return None
        for page in pages:
            self._users[page] += 1
            self._free.pop(page, None)
        for content in full[shared:]:
            pages.append(page := self.take())
            self._contents[page] = prefix, content
            self._found[prefix, content] = page, (number := next(self._numbers))
            prefix = number
        return [*pages, self.take()], shared

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        if content := self._contents.pop(page, None):
            del self._found[content]
        self._users[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlasts what follows it
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._contents)

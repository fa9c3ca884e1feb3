"""Uses a report's page as a person would: with real clicks, key presses or taps."""

from pathlib import Path

WIDTHS = {"mouse": 1280, "keyboard": 1280, "finger": 390}
_HEIGHT = 600
_MOST_KEYS = 400
_FLAWS = Path(__file__).with_name("flaws.js").read_text()
# The key that brings the focus nearer to an element. Tab stops at one bar of the timeline, and arrows go on from it.
_NEXT_KEY = """(target) => {
  const from = document.activeElement;
  if (from === target) return null;
  const isAhead = from.compareDocumentPosition(target) & Node.DOCUMENT_POSITION_FOLLOWING;
  if (!from.matches(".bar") || !target.matches(".bar")) {
    const stop = target.matches(".bar") ? document.querySelector(".bar[tabindex='0']") : target;
    return from.compareDocumentPosition(stop) & Node.DOCUMENT_POSITION_FOLLOWING ? "Tab" : "Shift+Tab";
  }
  if (from.parentNode === target.parentNode) return isAhead ? "ArrowRight" : "ArrowLeft";
  return isAhead ? "ArrowDown" : "ArrowUp";
}"""


class Reader:
    def __init__(self, browser, hand):
        self.hand, self.complaints, self._address = hand, [], None
        self.page = browser.new_page(has_touch=hand == "finger", offline=True)
        self.page.on("pageerror", lambda error: self.complaints.append(error.stack))
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("request", lambda asked: asked.url == self._address or self.complaints.append(asked.url))

    def open(self, path):
        self._address = path.as_uri()
        self.page.set_viewport_size({"width": WIDTHS[self.hand], "height": _HEIGHT})
        self.page.goto(self._address)
        return self

    def find(self, selector, text=None):
        return self.page.locator(selector, has_text=text)

    def choose(self, element):
        if self.hand == "keyboard":
            self._focus(element.element_handle())
            self.page.keyboard.press("Enter")
        elif self.hand == "finger":
            element.tap()
        else:
            element.click()
        self._settle()

    def search(self, within, text):
        self.find(f"{within} input").fill(text)

    def show_all(self, within):
        while (buttons := self.find(f"{within} .rest:visible")).count():
            self.choose(buttons.first)

    def close_panel(self):
        if self.hand == "keyboard":
            self.page.keyboard.press("Escape")
        else:
            self.choose(self.find("dialog button", "Close"))
        assert not self.find("dialog").is_visible()

    def unfold(self):
        """Opens every disclosure at once."""
        while self.find("details:not([open])").evaluate_all(
            "all => all.map((each) => (each.open = true)).length"
        ):
            self._settle()

    def texts(self, selector):
        return self.find(selector).all_text_contents()

    def rows(self, within):
        """Each row of a table, by its headings."""
        return self.find(f"{within} tbody tr").evaluate_all(
            "rows => rows.map((row) => Object.fromEntries([...row.cells].map((c) => [c.dataset.label, c.textContent])))"
        )

    def facts(self, within="dialog"):
        return dict(zip(self.texts(f"{within} dt"), self.texts(f"{within} dd"), strict=True))

    def flaws(self, width=None):
        if width:
            self.page.set_viewport_size({"width": width, "height": _HEIGHT})
            self._settle()
        return self.page.evaluate(_FLAWS)

    def _focus(self, handle):
        for _ in range(_MOST_KEYS):
            if (key := handle.evaluate(_NEXT_KEY)) is None:
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"no key reaches {handle.text_content()!r}")

    def _settle(self):
        self.page.evaluate(
            """async () => {
              do await new Promise(requestAnimationFrame);
              while (document.querySelector("[aria-busy]"));
            }"""
        )

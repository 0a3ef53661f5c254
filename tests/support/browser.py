"""Headless Chromium that can reach loopback alone, and keeps what its console complains of."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.programs import need

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_page(expected=(), **options):
    """Leaving the block fails if there was a console error, an exception or a dialog.

    `expected` has words of the console errors that the test causes on purpose.
    """
    complaints = []

    def note(message):
        # A page that outlives its server goes on asking for the header's status.
        is_status = message.location.get("url", "").endswith("/ingest")
        is_expected = is_status or any(words in message.text for words in expected)
        if message.type == "error" and not is_expected:
            complaints.append(message.text)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=need("chromium"), args=_FLAGS, chromium_sandbox=False
        )
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 800}, **options})
        page.set_default_timeout(60_000)
        page.on("console", note)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
    assert not complaints, complaints

"""The page in Chromium: what only a real browser can show."""

import contextlib
import shutil

import pytest
from playwright.async_api import async_playwright, expect
from starlette.responses import HTMLResponse

from idempotency import open_store
from tests.cases.shop import Shop, serving
from tests.cases.stepped import SteppedShop
from tests.review.person import site
from tests.support.servers import ROOT, free_port

AXE = ROOT / ".tools/node_modules/axe-core/axe.min.js"
HOSTILE = "<img/src=x/onerror=document.title='run'>" + "long" * 50


@pytest.fixture
async def browser():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed")
    async with async_playwright() as playwright:
        # The second flag keeps the browser from looking up any name, so it talks only to the test's servers.
        flags = ["--disable-quic", "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = await playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        await browser.close()


@pytest.fixture
def tab(browser, app):
    @contextlib.asynccontextmanager
    async def tab(app=app, host="127.0.0.1", **options):
        """A signed-in tab on the overview. It fails if the page breaches its own Content-Security-Policy."""
        async with serving(app) as url:
            root = url.replace("127.0.0.1", host) + "/ops/review/"
            async with await browser.new_context(base_url=root, **options) as context:
                await context.add_cookies([{"name": "user", "value": "dana", "url": root}])
                page, errors = await context.new_page(), []
                page.on("console", lambda message: errors.append(message.text))
                await page.goto(root)
                yield page
                assert [error for error in errors if "-src" in error or "form-action" in error] == []

    return tab


async def press(page, name):
    """Tab to the control of that name, and press Enter."""
    await tab_to(page, page.get_by_role("link", name=name, exact=True).or_(page.get_by_role("button", name=name)).first)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def tab_to(page, control):
    for _ in range(40):
        await page.keyboard.press("Tab")
        if await control.evaluate("control => control === document.activeElement"):
            assert await control.evaluate("control => getComputedStyle(control).outlineStyle") != "none"
            return
    pytest.fail(f"The keyboard does not reach {control}")


async def open_form(page, label):
    await page.goto("cases")
    await page.get_by_role("link", name="k", exact=True).click()
    await page.get_by_role("link", name=label).click()


# Browsers send Sec-Fetch-Site to the first host. To the second they send only Origin.
@pytest.mark.parametrize("host", ["127.0.0.1", "ops.test"])
async def test_case_is_settled_with_the_keyboard_alone_and_without_scripts(shop, tab, events, host):
    async with tab(host=host, java_script_enabled=False) as page:
        for name in ("POST /pay", "k", "It happened…"):
            await press(page, name)
        await tab_to(page, page.get_by_label("How do you know"))
        await page.keyboard.type("It is on the statement")
        await press(page, "Confirm this case")
        await expect(page.get_by_role("status")).to_contain_text("dana confirmed it")
    assert [(event.kind, event.by, event.reason) for event in events] == [
        ("confirmed", "dana", "It is on the statement")
    ]


async def test_double_click_and_the_back_button_release_only_the_attempt_that_was_seen(shop, tab, events):
    async with tab() as page:
        await open_form(page, "It did not happen")
        await page.get_by_label("Why is it safe").fill("Not at the bank")
        await page.get_by_role("button", name="Release this case").dblclick()
        await expect(page.get_by_role("status")).to_be_visible()
        await shop.post(then="raise", json={"card": "private body"})
        await page.go_back()
        await expect(page.get_by_role("alert")).to_contain_text("This case has changed")
    assert [event.kind for event in events] == ["released"]
    assert len(shop.runs) == 2


@pytest.mark.parametrize("host", ["127.0.0.1", "ops.test"])
async def test_another_site_can_neither_post_a_form_nor_frame_the_page(shop, tab, events, host):
    async with tab(host=host) as page:
        await open_form(page, "Give up")
        await page.get_by_label("Why are you giving up").evaluate("field => field.textContent = 'Forged'")
        await page.locator("form").evaluate("form => form.setAttribute('action', new URL('settle', location))")
        form = await page.locator("form").evaluate("form => form.outerHTML")
        # Another port is another origin, and gets the person's cookies all the same.
        async with serving(HTMLResponse(f'{form}<iframe src="{page.url}"></iframe>')) as other:
            await page.goto(other.replace("127.0.0.1", host))
            assert "Give up" not in await page.frames[1].content()
            await page.get_by_role("button", name="Discard this case").click()
            await expect(page.locator("body")).to_contain_text("so nothing was changed")
    assert events == []


async def every_view(page):
    """Walk through each kind of view, and yield at each."""

    async def click(name, role="link"):
        async with page.expect_navigation():
            await page.get_by_role(role, name=name).first.click()

    yield
    for address in ("cases?q=nothing", "cases?age=soon", "case?id=0", "cases"):
        await page.goto(address)
        yield
    for name in ("order-1", "This step happened"):
        await click(name)
        yield
    await page.get_by_label("Text, such as an id").check()
    await page.get_by_label("How do you know").fill("The result is missing")
    await click("Confirm this step", "button")
    yield
    await click("Cancel")
    await click("Show its data", "button")
    yield
    await page.goto("cases?route=POST+/pay")
    await click("long")
    yield
    await page.goto("group?action=discard&route=POST+/pay")
    yield
    await page.get_by_label("Why are you giving up").fill("Test data")
    await click("Discard the ticked cases", "button")
    await expect(page.get_by_role("status")).to_contain_text("2 of 2 cases discarded")
    yield


async def assert_accessible(page):
    if not AXE.exists():
        pytest.skip("axe-core is not installed")
    await page.evaluate(AXE.read_text())
    report = await page.evaluate("axe.run()")
    assert [(each["id"], each["nodes"][0]["html"]) for each in report["violations"]] == [], page.url
    assert report["passes"]
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{page.url} scrolls sideways"


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
async def test_every_view_is_accessible_and_fits_the_screen(store, shop, tab, scheme, width):
    await SteppedShop(store, keep_request=True).post("order-1", fails_in="charge")
    await Shop(store).post(HOSTILE, then="raise", note=HOSTILE)
    async with tab(color_scheme=scheme, viewport={"width": width, "height": 800}) as page:
        brightness = await page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (brightness < 128) == (scheme == "dark")
        async for _ in every_view(page):
            await assert_accessible(page)
            assert await page.locator("img").count() == 0


async def test_page_of_a_store_that_is_down_is_accessible(tab):
    async with (
        contextlib.aclosing(open_store(f"redis://127.0.0.1:{free_port()}")) as store,
        tab(site(store)) as page,
    ):
        await expect(page.get_by_role("alert")).to_contain_text("does not mean that there are none")
        await assert_accessible(page)

"""Sends input to a Playwright page of the app, and waits for its state."""

from playwright.sync_api import expect

from tests.helpers.serving import GRAY_LEVELS_PER_SECOND, INITIAL_GRAY_LEVEL

PRESS_MILLISECONDS = 120  # How long a user typically holds a mouse button down.
# Evaluates to the time in seconds of the displayed frame of a brightness ramp video.
DISPLAYED_TIME_SCRIPT = f"""(() => {{
  const video = document.querySelector("video");
  if (!video || video.readyState < 2 || video.seeking) return NaN;
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.drawImage(video, 0, 0, 1, 1);
  const grayLevel = context.getImageData(0, 0, 1, 1).data[1];
  return (grayLevel - {INITIAL_GRAY_LEVEL}) / {GRAY_LEVELS_PER_SECOND};
}})()"""


def wait_for_frame(page, start, end):
    """Waits until the displayed frame is between `start` and `end` seconds."""
    # One gray level is 0.25 s, and the codec adds an error of a few levels.
    script = f"""() => new Promise((resolve, reject) => {{
      setTimeout(() => reject(`no frame from {start} to {end} s in 60 s`), 60_000);
      const timer = setInterval(() => {{
        const time = {DISPLAYED_TIME_SCRIPT};
        if ({start - 0.8} <= time && time <= {end + 0.5}) resolve(clearInterval(timer));
      }}, 30);
    }})"""
    page.evaluate(script)


def wait_for_label(page, qid):
    """Waits until the review page accepts input for `qid`, and has its video's duration."""
    expect(page.locator(".stage .tags")).to_contain_text(f"qid {qid}")
    expect(page.locator("[inert]")).to_have_count(0)
    expect(page.locator(".timeline .axis")).to_contain_text("0:20.0")


def expect_status(page, text):
    """Waits until the status lines contain `text`."""
    expect(page.locator(".message")).to_contain_text(text)


def press_keys(page, keys, expected_status):
    """Presses the space-separated `keys`, and waits for `expected_status`."""
    for key in keys.split():
        page.keyboard.press(key)
    expect_status(page, expected_status)


def click_button(page, name, click_count=1):
    """Clicks the first button called `name`, with presses of a realistic duration."""
    button = page.get_by_role("button", name=name).first
    button.click(click_count=click_count, delay=PRESS_MILLISECONDS)


def send_second_click(page):
    """Sends the second click of a double-click, at the pointer's current position."""
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


def get_element_point(page, selector, width_fraction):
    """Returns the (x, y) at `width_fraction` along the middle of the first match of `selector`."""
    box = page.locator(selector).first.bounding_box()
    return box["x"] + width_fraction * box["width"], box["y"] + box["height"] / 2


def drag_pointer(page, start_point, end_point):
    """Drags the mouse from `start_point` to `end_point`, each an (x, y) in pixels."""
    page.mouse.move(*start_point)
    page.mouse.down()
    page.mouse.move(*end_point, steps=3)
    page.mouse.up()


def draw_window(page, start_fraction, end_fraction):
    """Drags across the editable track, between two fractions of its width."""
    start_point = get_element_point(page, ".editable", start_fraction)
    end_point = get_element_point(page, ".editable", end_fraction)
    drag_pointer(page, start_point, end_point)

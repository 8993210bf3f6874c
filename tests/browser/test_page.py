"""The labelling page in Chromium. `make test-browser` runs these."""

import pytest

from playout.domains.text.labelling.answers import Question
from tests.labelling import choose, post, questions, rows, serving, stocked

MARKUP = "<img src=x onerror='document.title=1'><script>document.title=1</script> &amp; <b>bold</b>"
ARABIC = "هذه جملة مكتوبة من اليمين إلى اليسار، وفيها الرقم 42."
CTRL = 2


def key_of(tab, response):
    return str(tab.responses().index(response) + 1)


def test_everything_can_be_done_by_keyboard(tab):
    with stocked(questions(9), goal=4) as store, serving(store, instructions="Prefer dogs.") as server:
        tab.open(server.url, "Ana")
        assert "Prefer dogs." in tab.text()
        tab.press("i")
        tab.until("Prefer dogs.", gone=True)
        for key, then in [
            (key_of(tab, "dog"), 1),
            ("s", 2),
            ("k", 3),
            ("B", 4),
            ("u", 3),
            ("u", 2),
            ("b", 3),
        ]:
            tab.press(key)
            tab.until(f"prompt {then}")
        tab.press("m")
        tab.until("Picks the first shown")
        tab.press("1")  # which means nothing here
        tab.press("Escape")
        tab.press("e")
        tab.press(key_of(tab, "cat"))
        tab.type("s sunk")  # whose letters are no commands here
        tab.press("s")
        tab.press("Enter", modifiers=CTRL)
        tab.until("All the labels are in")
        assert [(row["number"], row["verdict"], row["best"]) for row in rows()] == [
            (0, "best", 3),
            (1, "same", None),
            (2, "bad", None),
            (3, "edited", 4),
        ]
        assert rows()[3]["completion"] == " cats sunks"
        tab.press("u")
        tab.until("3 of 4 labels")
        tab.press("n")
        tab.type("Bo")
        tab.press("Enter")
        tab.until("Other labellers have the last questions")


def test_keys_go_by_position_on_a_keyboard_with_other_letters(tab):
    with stocked(questions(3)) as store, serving(store) as server:
        tab.open(server.url, "ليلى")
        for key, code, then in [("س", "KeyS", 1), ("&", "Digit1", 2)]:
            tab.press(key, code=code)
            tab.until(f"prompt {then}")
    assert [(row["verdict"], row["labeller"]) for row in rows()] == [("same", "ليلى"), ("best", "ليلى")]


def test_a_double_click_a_bounce_or_a_held_key_answers_one_question(tab):
    with stocked(questions(9)) as store, serving(store) as server:
        tab.open(server.url, "Ana")
        tab.click(".choose")
        tab.until("prompt 1")
        tab.click(".choose", count=2)
        tab.press("1", autoRepeat=True)
        assert tab.value("['s', 's'].map(key => document.dispatchEvent(new KeyboardEvent('keydown', {key})))")
        tab.until("prompt 2")
        tab.value(  # the next press comes the moment that the next question does
            "new MutationObserver(() => document.querySelector('#bad').click())"
            ".observe(document.querySelector('#responses'), {childList: true}) || 0"
        )
        tab.press("s")
        tab.until("prompt 3")
    assert [row["verdict"] for row in rows()] == ["best", "same", "same"]


def test_a_reload_keeps_the_name_the_question_its_order_and_an_unfinished_edit(tab):
    with stocked(questions(3)) as store, serving(store) as server:
        tab.open(server.url, "Ana")
        shown = tab.responses()
        tab.press("e")
        tab.press("3")
        tab.type(" and more")
        tab.open(server.url)
        tab.until("Write what it should have said")
        assert (tab.responses(), tab.value("document.activeElement.value")) == (
            shown,
            f" {shown[2]} and more",
        )
        tab.press("Escape")
        tab.until("Which response is best?")
    assert rows() == []


def test_an_answer_to_a_server_that_has_gone_waits_for_its_return(tab):
    with stocked(questions(3)) as store, serving(store) as server:
        tab.open(server.url, "Ana")
    tab.press(key_of(tab, "cat"))
    tab.until("The server does not answer")
    assert "prompt 0" in tab.text()
    with stocked() as store, serving(store):
        tab.until("prompt 1")
        assert "does not answer" not in tab.text()
    assert [row["best"] for row in rows()] == [2]


def test_a_tab_that_has_fallen_behind_says_so_and_catches_up(tab):
    with stocked(questions(3)) as store, serving(store) as server:
        tab.open(server.url, "Ana")
        post(server.url, "answer", ticket=post(server.url, "visit")["question"]["ticket"], verdict="bad")
        tab.press("1")
        tab.until("answered in another tab")
        assert "prompt 1" in tab.text()
    assert [row["verdict"] for row in rows()] == ["bad"]


def test_a_page_that_waits_goes_on_by_itself_and_an_edit_that_is_too_long_is_kept(tab):
    with stocked() as store, serving(store, pause="The model is training.") as server:
        tab.open(server.url, "Ana")
        assert "The model is training." in tab.text()
        store.add(questions(1))
        tab.until("prompt 0")
        tab.press("e")
        tab.press("1")
        tab.value("(document.activeElement.value = 'word '.repeat(210_000)).length")
        tab.press("Enter", modifiers=CTRL)
        tab.until("too long to save")
        assert tab.value("document.activeElement.value.length") == 1_050_000


@pytest.mark.parametrize("size", [(320, 568), (390, 844), (1280, 800)])
def test_any_text_stays_text_and_stays_on_the_screen(tab, size):
    chat = [{"role": MARKUP, "content": "word " * 2000}, {"role": "user", "content": ARABIC}]
    responses, name = (MARKUP, ARABIC, "x" * 3000, ""), MARKUP[:60]
    with (
        stocked([Question(chat, responses)] * 3, goal=3) as store,
        serving(store, instructions=MARKUP) as server,
    ):
        choose(store, "y" * 60, MARKUP)
        tab.open(server.url, name, size)
        assert sorted(tab.responses()) == sorted([*responses[:3], "(blank)"])
        assert (tab.text("#instructions"), tab.text("#who")) == (MARKUP, name)
        assert (
            tab.value("[...document.querySelectorAll('.text:dir(rtl)')].map(x => x.textContent)")
            == [ARABIC] * 2
        )
        for control, then in [
            ("#start-edit", "Edit this"),
            (".choose", "Save as a demonstration"),
            ("#cancel", "Which response is best?"),
            ("#same", "2 of 3"),
            ("li:last-child .choose", "win rate"),
        ]:
            assert tab.overflowing() == []
            server.desk.rivals = (MARKUP, "x" * 200)  # so that it ends with a win rate
            tab.click(control)
            tab.until(then)
        assert tab.overflowing() == []
        assert MARKUP in tab.text(".verdict")
        assert tab.value("document.querySelectorAll('body :is(img, script)').length") == 0
        asked = [event["request"]["url"] for event in tab.browser.seen("Network.requestWillBeSent")]
        assert all(url.startswith((server.url, "data:")) for url in asked)
        assert tab.browser.seen("Log.entryAdded") == []

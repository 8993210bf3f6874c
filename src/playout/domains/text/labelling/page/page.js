// The server decides which question a labeller has. Each of its replies is the whole state, which `draw` shows.
import { $, counted, number, tag } from "./dom.js";
import { summaryOf } from "./summary.js";

const SETTLE = 300; // milliseconds in which a press is taken to be meant for the question before
const RETRY = 1000;
const LOST = "The server does not answer. Nothing is lost: this page keeps trying, and goes on when it is back.";

let name = localStorage.getItem("name");
let state = null;
let mode = "choose"; // or "pick" a response to edit, "edit" it, "summary" or "name"
let drawn = { ticket: null, at: 0 };
let busy = false;
let poll;

const drafts = {
  get: () => JSON.parse(sessionStorage.getItem(state.question.ticket)),
  set: (place, text) => sessionStorage.setItem(state.question.ticket, JSON.stringify([place, text])),
  drop: (ticket) => sessionStorage.removeItem(ticket),
};

function say(words) {
  $("#note").textContent = words;
  $("#note").hidden = !words;
}

/** The server's reply, or null if it refuses. Every request is safe to repeat, so it is sent until it arrives. */
async function ask(action, fields) {
  const request = { method: "POST", body: JSON.stringify({ name, ...fields }) };
  for (let tries = 1; ; tries++) {
    try {
      const reply = await fetch(action, { ...request, signal: AbortSignal.timeout(30_000) });
      if (reply.ok) return await reply.json();
      const reason = reply.status === 413 ? "That text is too long to save." : await reply.text();
      say(reply.status < 500 ? reason : `${reason} This page keeps trying.`);
      if (reply.status < 500) return null;
    } catch {
      if (action !== "visit" || tries > 3) say(LOST); // a run is briefly away before its blind comparison
    }
    await new Promise((resume) => setTimeout(resume, RETRY));
  }
}

/** One request at a time. The page changes only once the server has it on disk. */
async function send(action, fields = {}) {
  if (busy) return;
  busy = true;
  clearTimeout(poll);
  document.body.ariaBusy = "true";
  const reply = await ask(action, fields);
  if (reply) {
    if (action === "answer" && !reply.note) drafts.drop(fields.ticket);
    const news = $("#summary").hidden || reply.labels !== state.labels || reply.done !== state.done;
    [state, name] = [reply, reply.name];
    localStorage.setItem("name", name);
    if (action !== "visit" || mode === "name") mode = "choose";
    if (news && (state.done || mode === "summary")) await fetchSummary();
    say(state.note);
    draw();
  } else if (!state) {
    enter("name");
  }
  busy = false;
  document.body.ariaBusy = "false";
  if (state && !state.question && !state.done && mode !== "name") poll = setTimeout(send, RETRY / 2, "visit");
}

async function fetchSummary() {
  const found = await ask("summary");
  if (found) $("#summary").replaceChildren(...summaryOf(found, state));
}

function answer(verdict, more) {
  if (performance.now() - drawn.at > SETTLE) send("answer", { ticket: drawn.ticket, verdict, ...more });
}

function enter(next) {
  mode = next;
  draw();
}

function edit(place) {
  const [undone, text] = state.question.draft ?? [];
  drafts.set(place, undone === place ? text : state.question.responses[place]);
  enter("edit");
}

function text(words) {
  const element = words.trim() ? tag("p.text", words.replace(/^ /, "")) : tag("p.text.soft", "(blank)");
  element.dir = "auto";
  return element;
}

function card(response, place) {
  const choose = tag("button.choose", tag("kbd", `${place + 1}`), " ", tag("span"));
  choose.dataset.key = place + 1;
  choose.onclick = () => (mode === "pick" ? edit(place) : answer("best", { place }));
  return tag("li", text(response), choose);
}

function drawQuestion({ ticket, prompt, responses }) {
  const turns = prompt.map((turn) => tag("div.turn", tag("small", turn.role ?? "prompt"), text(turn.text)));
  $("#prompt").replaceChildren(...turns);
  $("#responses").replaceChildren(...responses.map(card));
  $("#responses").dataset.count = responses.length;
  drawn = { ticket, at: performance.now() };
}

function draw() {
  const question = state?.question;
  const fresh = question && question.ticket !== drawn.ticket;
  if (fresh) drawQuestion(question);
  if (fresh && mode === "choose" && drafts.get()) mode = "edit"; // as after a reload
  const usual = state?.done ? "summary" : question ? "asking" : "waiting";
  const screen = { name: "welcome", summary: "summary" }[mode] ?? usual;
  for (const id of ["welcome", "asking", "waiting", "summary"]) $(`#${id}`).hidden = id !== screen;
  $("header").hidden = screen === "welcome";
  $("footer").hidden = screen === "welcome" || mode === "edit" || (mode === "summary" && !state.done);
  if (screen === "welcome") return $("#name").select();

  Object.assign($("progress"), { max: state.goal, value: state.labels });
  const total = counted(state.goal, state.blind ? "comparison" : "label");
  $("#count").textContent = `${number(state.labels)} of ${total} · ${number(state.own)} yours`;
  $("#who").textContent = name;
  $("#to-summary").hidden = state.done;
  $("#to-summary span").textContent = mode === "summary" ? "Back" : "Summary";
  $("#pause").textContent = state.pause;
  $("#instructions").textContent = state.instructions;
  $("#guide").hidden = !state.instructions;
  for (const id of ["same", "bad", "start-edit", "skip"]) $(`#${id}`).hidden = screen !== "asking";
  $("#start-edit").hidden ||= state.blind; // an edit would say nothing of which model is better
  $("#start-edit").ariaPressed = mode === "pick";
  $("#undo").disabled = !state.undo;
  if (screen !== "asking") return;

  const choose = `Which response is ${question.responses.length > 2 ? "best" : "better"}?`;
  $("#ask").textContent = { pick: "Which response will you edit?", edit: "Write what it should have said" }[mode] ?? choose;
  for (const label of document.querySelectorAll(".choose span")) label.textContent = mode === "pick" ? "Edit this" : "Choose";
  $("#responses").hidden = mode === "edit";
  $("#editor").hidden = mode !== "edit";
  if (fresh) {
    $("#prompt").scrollTop = $("#prompt").scrollHeight; // the responses follow from its end
    scrollTo(0, 0);
  }
  if (mode === "edit") $("#edit").value = drafts.get()[1];
  $(mode === "edit" ? "#edit" : "#ask").focus({ preventScroll: mode !== "edit" });
}

$("#welcome").onsubmit = (event) => {
  event.preventDefault();
  send("visit", { name: $("#name").value });
};
$("#editor").onsubmit = (event) => {
  event.preventDefault();
  answer("edited", { place: drafts.get()[0], edit: $("#edit").value });
};
$("#edit").oninput = () => drafts.set(drafts.get()[0], $("#edit").value);
$("#cancel").onclick = () => {
  drafts.drop(drawn.ticket);
  enter("choose");
};
for (const verdict of ["same", "bad", "skip"]) $(`#${verdict}`).onclick = () => answer(verdict);
$("#start-edit").onclick = () => enter(mode === "pick" ? "choose" : "pick");
$("#undo").onclick = () => send("undo", { ticket: state.undo });
$("#rename").onclick = () => {
  clearTimeout(poll);
  $("#name").value = name;
  enter("name");
};
$("#to-summary").onclick = () => {
  if (mode === "summary") return enter(state.question && drafts.get() ? "edit" : "choose");
  mode = "summary";
  send("visit");
};

// The second half of a double click would land on the next question.
document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.stopPropagation(), true);

document.addEventListener("keydown", (event) => {
  if (event.repeat || event.isComposing) return;
  if (event.key === "Escape" && state) {
    if (mode === "edit") $("#cancel").click();
    else if (mode === "summary") $("#to-summary").click();
    else if (mode === "name") send("visit");
    else enter("choose");
  } else if (mode === "edit") {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#editor").requestSubmit();
  } else if (mode !== "name" && !(event.ctrlKey || event.metaKey || event.altKey)) {
    // On a keyboard with other letters, or with digits under Shift, a key goes by its position.
    const key = /^[a-z\d]$/i.test(event.key) ? event.key : event.code.replace(/^(Key|Digit)/, "");
    const target = [...document.querySelectorAll("[data-key]")].find((x) => x.dataset.key === key.toLowerCase());
    if (target && !target.closest("[hidden]")) {
      event.preventDefault();
      target.click();
    }
  }
});

// Another tab may have moved on meanwhile.
document.addEventListener("visibilitychange", () => !document.hidden && state && mode === "choose" && send("visit"));

if (name) send("visit");
else enter("name");

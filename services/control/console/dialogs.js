// Forms and questions, shown over the page.

import { draw, h, reload } from "./dom.js";
import { problem, values } from "./parts.js";

/**
 * `submit` gets the form's values, with the pressed button's as `pressed`. What it throws is shown in the form.
 * It may give `{note}` to go on with the form, or `{result}` to show in its place. Otherwise the dialog closes.
 */
export function dialog({ title, content, buttons, submit, wide }) {
  const element = document.body.appendChild(document.createElement("dialog"));
  Object.assign(element, { className: wide ? "wide" : "", ariaLabel: title, onclose: () => element.remove() });
  let isBusy = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    const state = await submit({ ...values(event.target), pressed: event.submitter?.value }).catch((error) => ({ error }));
    isBusy = false;
    if (state?.error || state?.note || state?.result) show(state);
    else element.close();
    reload();
  };
  const show = ({ error, note, result }) => {
    draw(element, h("form", { onsubmit },
      h("h2", title),
      h("div.content", { key: Boolean(result) }, [result ?? content]),
      problem(error),
      note && h("div.note", { role: "status" }, [note]),
      h("footer.actions", { key: "buttons" },
        h("button", { type: "button", onclick: () => element.close() }, result ? "Done" : "Close"),
        !result && buttons)));
    if (result) element.querySelector("footer button").focus();
  };
  show({});
  element.showModal();
}

export const opens = (selector, label, open) => h(selector, { key: label, type: "button", onclick: open }, label);

/** A button for what cannot be undone. */
export function confirmed(label, title, text, perform) {
  const submit = async () => void (await perform());
  return opens("button.danger", label, () => dialog({ title, content: h("p", text), buttons: h("button.danger", label), submit }));
}

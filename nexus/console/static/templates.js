// The templates, and the page from which one is submitted.

import { ApiError, get, post, send } from "./api.js";
import { h } from "./dom.js";
import { clearFaults, focusOnFault, parameterFields } from "./form.js";
import { parseExactly } from "./numbers.js";
import { block, card, empty, facts, heading, problems, runLink, runsAddress, table } from "./parts.js";

// This keeps what has been typed into each form, so that it is still there after Back.
const drafts = new Map();

const imageOf = ({ container }) => `${container.registry}/${container.image}:${container.versionTag}`;

/** @param {import("./page.js").Page} page */
export async function templateList(page) {
  const draw = async () => {
    const templates = await get("templates", page.signal);
    const list = table("Templates", templates.items, {
      Template: ({ name }) => h("a", { href: `#/templates/${name}` }, name),
      Image: ({ spec }) => h("code", imageOf(spec)),
      Parameters: ({ spec }) => Object.keys(spec.dispatch?.parameterSchema?.properties ?? {}).join(", "),
      Queue: ({ spec }) => spec.dispatch?.queue ?? "default",
      Runs: ({ name }) => h("a", { href: runsAddress({ algorithm: name }) }, "Show"),
    });
    const broken = templates.problems.map((each) => [each.source, each.field, each.reason].filter(Boolean).join(": "));
    return [h("div.stack", problems(broken)), templates.items.length ? list : empty("No templates yet", h("code", "nexus init NAME"), " writes one that works.")];
  };
  page.show("Templates", heading("Templates"), await page.live(draw));
}

/** @param {import("./page.js").Page} page */
export async function templatePage(page, name) {
  const read = async (path) => parseExactly(await send(path, { signal: page.signal }));
  const like = encodeURIComponent(page.query.get("like") ?? "");
  const [{ spec }, run, request] = await Promise.all([read(`templates/${name}`), like && read(`runs/${like}`), like && read(`runs/${like}/request`)]);
  if (run && (run.algorithm !== name || !run.parameters)) throw new ApiError(`Run ${run.id} is not one of ${name}, or its parameters are too large for a form.`, 400);
  const origin = run && h("p.muted", "It starts from run ", runLink(run.id), ", and keeps that run's priority, overrides and any code that it brought.");
  const limits = Object.entries(spec.computeResources?.limits ?? {}).map((pair) => pair.join(" "));
  page.show(
    name,
    heading(name, h("a.choice", { href: runsAddress({ algorithm: name }) }, "Its runs")),
    h(
      "div.pair",
      card("Submit a run", page.holds("submitter", name) ? [origin || null, submitForm(page, spec, request || { algorithm: name }, run ? run.parameters : undefined)] : empty("Your role cannot submit this template")),
      card(
        "Template",
        facts({ Image: h("code", imageOf(spec)), Command: h("code", spec.command), Limits: limits.join(", ") || null, Workgroup: spec.workgroupRef?.name }),
        h("details", h("summary", "The whole spec"), block(JSON.stringify(spec, null, 2), "Spec")),
      ),
    ),
  );
}

/** @param {import("./page.js").Page} page */
function submitForm(page, spec, request, given) {
  const parameters = parameterFields(spec.dispatch?.parameterSchema, given);
  const [tag, queue] = [h("input", { value: request.tag }), h("input", { value: request.queue, placeholder: spec.dispatch?.queue })];
  const errors = h("div", { role: "alert" });
  // A second click, or another try after a lost answer, is the same run until something is edited.
  let key;
  const onsubmit = async (event) => {
    event.preventDefault();
    key ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
    clearFaults(form);
    errors.replaceChildren();
    const body = { ...request, parameters: parameters.read(), tag: tag.value || null, queue: queue.value || null };
    if (focusOnFault(form)) return;
    try {
      page.leaveFor(`#/runs/${(await post("runs", body, { headers: { "Idempotency-Key": key } })).id}`);
    } catch (error) {
      for (const { path, detail } of error.fields) parameters.complain(path, detail);
      if (error.status === 401) page.report(error);
      else if (!focusOnFault(form)) errors.replaceChildren(...problems([error.message]));
    }
  };
  // A draft goes by the fields' order, so it does not outlast an edit of the schema.
  const draftKey = JSON.stringify([page.user.name, request.algorithm, page.query.get("like"), spec.dispatch?.parameterSchema]);
  const oninput = () => {
    key = undefined;
    drafts.set(draftKey, inputs.map((input) => input.value));
  };
  const form = h(
    "form.stack",
    { onsubmit, oninput, novalidate: true },
    parameters.element,
    h("div.filters", h("label", "Tag", tag), h("label", "Queue", queue)),
    errors,
    h("div", h("button.primary", "Submit")),
  );
  const inputs = [...form.querySelectorAll("input, select, textarea")];
  for (const [index, value] of (drafts.get(draftKey) ?? []).entries()) inputs[index].value = value;
  return form;
}

import { get, post, send } from "./api.js";
import { h } from "./dom.js";
import { parameterFields } from "./form.js";
import { parseExactly } from "./numbers.js";
import { block, card, empty, facts, heading, problems, runsAddress, table } from "./parts.js";

const imageOf = ({ container }) => `${container.registry}/${container.image}:${container.versionTag}`;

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

export async function templatePage(page, name) {
  const { spec } = parseExactly(await (await send(`templates/${name}`, { signal: page.signal })).text());
  const limits = Object.entries(spec.computeResources?.limits ?? {}).map((pair) => pair.join(" "));
  page.show(
    name,
    heading(name, h("a.choice", { href: runsAddress({ algorithm: name }) }, "Its runs")),
    h(
      "div.pair",
      card("Submit a run", page.holds("submitter", name) ? submitForm(name, spec) : empty("Your role cannot submit this template")),
      card(
        "Template",
        facts({ Image: h("code", imageOf(spec)), Command: h("code", spec.command), Limits: limits.join(", ") || null, Workgroup: spec.workgroupRef?.name }),
        h("details", h("summary", "The whole spec"), block(JSON.stringify(spec, null, 2), "Spec")),
      ),
    ),
  );
}

function submitForm(algorithm, spec) {
  const parameters = parameterFields(spec.dispatch?.parameterSchema);
  const [tag, queue] = [h("input"), h("input", { placeholder: spec.dispatch?.queue ?? "default" })];
  const errors = h("div", { role: "alert" });
  // A second click, or another try after a lost answer, is the same run until something is edited.
  let key;
  const onsubmit = async (event) => {
    event.preventDefault();
    key ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
    try {
      const rest = JSON.stringify({ algorithm, tag: tag.value || null, queue: queue.value || null });
      const { id } = await post("runs", `{"parameters":${parameters.json()},${rest.slice(1)}`, { "Idempotency-Key": key });
      location.hash = `#/runs/${id}`;
    } catch (error) {
      errors.replaceChildren(...problems([error.message]));
    }
  };
  return h(
    "form.stack",
    { onsubmit, oninput: () => (key = undefined) },
    parameters.elements,
    h("div.filters", h("label", "Tag", tag), h("label", "Queue", queue)),
    errors,
    h("div", h("button.primary", "Submit")),
  );
}

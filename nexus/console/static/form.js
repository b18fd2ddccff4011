// Builds the fields for a template's parameters. They give JSON as text, so that numbers keep their digits.

import { h } from "./dom.js";
import { jsonNumber } from "./numbers.js";

export function parameterFields(schema) {
  const properties = Object.entries(schema?.properties ?? {});
  const fields = properties.map(([name, property]) => [name, field(name, resolved(property, schema), schema.required?.includes(name))]);
  const rest = schema?.additionalProperties !== false && jsonField(fields.length ? "Other parameters" : "Parameters", "A JSON object.");
  const json = () => {
    const filled = fields.filter(([, each]) => each.read());
    const members = filled.map(([name, each]) => `${JSON.stringify(name)}:${each.read()}`);
    const others = (rest && rest.read()) || "{}";
    if (!others.startsWith("{")) throw new Error("The parameters must be a JSON object, in { and }.");
    const [twice] = filled.find(([name]) => Object.hasOwn(JSON.parse(others), name)) ?? [];
    if (twice !== undefined) throw new Error(`${twice} is given twice: in its own field, and among the other parameters.`);
    return `{${[others.slice(1, -1).trim(), ...members].filter(Boolean).join()}}`;
  };
  return { elements: [fields.map(([, each]) => each.element), rest?.element], json };
}

/** Follows a local reference, and takes "this or null" for "this". */
function resolved(property, root) {
  const options = (property.anyOf ?? property.oneOf ?? []).filter((each) => each.type !== "null");
  const own = { ...(options.length === 1 && options[0]), ...property };
  return { ...(own.$ref?.startsWith("#") && target(decodeURIComponent(own.$ref.slice(1)), root)), ...own };
}

/** Resolves a reference. `name` is a JSON Pointer or an anchor. */
function target(name, root) {
  if (!name.startsWith("/")) return anchored(name, root);
  return name.split("/").slice(1).reduce((part, step) => part?.[step.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}

function anchored(name, part) {
  if (part?.$anchor === name || part?.$id === `#${name}`) return part;
  return Object.values(typeof part === "object" ? (part ?? {}) : {}).map((each) => anchored(name, each)).find(Boolean);
}

function field(name, schema, required) {
  const types = [schema.type].flat().filter((type) => type !== "null");
  const type = types.length === 1 ? types[0] : null;
  const label = [schema.title ?? name, required && h("span.muted", " (required)")];
  const hint = schema.description && h("small", schema.description);
  const labelled = (input, read) => ({ element: h("label", h("span", label), input, hint), read });
  const choices = schema.enum ?? (type === "boolean" && [true, false]);
  if (choices) {
    const option = (value) => h("option", { value: JSON.stringify(value), selected: JSON.stringify(value) === JSON.stringify(schema.default) }, typeof value === "string" ? value : JSON.stringify(value));
    const select = h("select", { required }, h("option", { value: "" }), choices.map(option));
    return labelled(select, () => select.value);
  }
  if (type === "number" || type === "integer") {
    // A browser's own number field drops the keys that it does not expect, so that 0,05 becomes 005.
    const input = h("input", { required, spellcheck: "false", value: schema.default == null ? null : JSON.stringify(schema.default) });
    return labelled(input, () => input.value && named(schema.title ?? name, () => jsonNumber(input.value, type === "integer")));
  }
  if (type === "string") {
    // An input of one line would drop a default's line breaks.
    const input = /[\r\n]/.test(schema.default)
      ? h("textarea", { rows: 3, required }, schema.default)
      : h("input", { required, value: schema.default, type: schema.format === "date" ? "date" : "text" });
    return labelled(input, () => input.value && JSON.stringify(input.value));
  }
  return jsonField(schema.title ?? name, `${schema.description ?? ""} As JSON.`, schema.default, required);
}

function jsonField(label, hint, initial, required) {
  const area = h("textarea", { rows: 3, spellcheck: "false", required }, initial === undefined ? "" : JSON.stringify(initial));
  const read = () => {
    if (area.value.trim()) named(label, () => JSON.parse(area.value));
    return area.value.trim();
  };
  return { element: h("label", h("span", label), area, h("small", hint)), read };
}

/** Puts the field's name in front of any error of `read`. */
function named(label, read) {
  try {
    return read();
  } catch (error) {
    throw new Error(`${label}: ${error.message}`);
  }
}

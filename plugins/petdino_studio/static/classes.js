// The side panel: the object count, a row for each class and a summary of the prompts.

import { $, createElement, formatCount } from "./dom.js";
import * as edits from "./edits.js";
import {
  findClassById, findClassByName, getActiveClass, getClassColor, getClasses, getExportedItems, getItemClass,
  getLoadError, getMissingMarks, getThreshold, state, subscribe, supportsPromptKind, updateState,
} from "./state.js";

// By class id. Rows are updated in place, so that their inputs keep the focus.
const rows = new Map();
let renderedRemovedClasses = "";

// A click moves another row's button under the pointer, which would receive the second half of a double click.
const ignoreRepeatedClicks = (action) => (event) => event.detail > 1 || action();

function createRow(classId) {
  const element = $("class-row").content.firstElementChild.cloneNode(true);
  const [swatch, nameInput, countOutput, removeButton, sourceLabel, slider, thresholdLabel] = element.children;
  const getClass = () => findClassById(classId);
  swatch.onclick = () => updateState({ activeClassId: classId });
  element.onpointerdown = () => updateState({ activeClassId: classId });
  removeButton.onclick = ignoreRepeatedClicks(() => edits.removeClass(getClass()));
  nameInput.onkeydown = (event) => {
    if (event.key === "Enter") nameInput.blur();
  };
  nameInput.oninput = () => nameInput.setCustomValidity("");
  nameInput.onchange = () => {
    const name = nameInput.value.trim();
    if (name && !findClassByName(name)) return edits.renameClass(getClass(), name);
    nameInput.value = getClass().name;
    nameInput.setCustomValidity("A class name must be unique and not blank.");
    nameInput.reportValidity();
  };
  slider.oninput = () => updateState({ thresholdPreview: { classId, threshold: slider.valueAsNumber } });
  slider.onchange = () => edits.setThreshold(getClass(), slider.valueAsNumber);
  return { element, swatch, nameInput, countOutput, removeButton, sourceLabel, slider, thresholdLabel };
}

const isInOpenedBank = (definition) => state.prompts.opened_names.includes(definition.name);

function describePromptSource(definition, exampleCount) {
  if (exampleCount) return formatCount(exampleCount, "example");
  if (isInOpenedBank(definition)) return "from the bank";
  return supportsPromptKind("text") ? "by name" : "no example yet";
}

function renderRow(row, definition, index, objectCount, exampleCount) {
  const threshold = getThreshold(definition);
  row.element.style.setProperty("--color", getClassColor(definition));
  row.element.ariaCurrent = definition === getActiveClass();
  row.swatch.textContent = index < 9 ? index + 1 : "";
  if (document.activeElement !== row.nameInput) row.nameInput.value = definition.name;
  row.nameInput.title = definition.name;
  row.nameInput.readOnly = isInOpenedBank(definition);
  row.removeButton.disabled = isInOpenedBank(definition);
  row.countOutput.value = objectCount;
  row.sourceLabel.textContent = describePromptSource(definition, exampleCount);
  row.slider.hidden = threshold === null;
  row.slider.value = threshold;
  row.thresholdLabel.textContent = threshold?.toFixed(2) ?? "";
}

function renderRows(items) {
  const classes = getClasses();
  const missingIds = new Set(state.prompts.missing_image_ids);
  const examples = Object.entries(state.project.annotations)
    .filter(([imageId]) => !missingIds.has(imageId))
    .flatMap(([, { marks }]) => marks.filter((mark) => mark.kind === "example"));
  const examplesByClass = Map.groupBy(examples, getItemClass);
  const itemsByClass = Map.groupBy(items, getItemClass);
  const list = $("classes");
  for (const [index, definition] of classes.entries()) {
    if (!rows.has(definition.id)) rows.set(definition.id, createRow(definition.id));
    const row = rows.get(definition.id);
    if (list.children[index] !== row.element) list.insertBefore(row.element, list.children[index] ?? null);
    renderRow(row, definition, index, itemsByClass.get(definition)?.length ?? 0, examplesByClass.get(definition)?.length);
  }
  while (list.children.length > classes.length) list.lastElementChild.remove();
}

function createRemovedRow(definition) {
  const name = createElement("span", { className: "truncated", title: definition.name }, definition.name);
  const onclick = ignoreRepeatedClicks(() => edits.restoreClass(definition));
  return createElement("li", {}, name, createElement("button", { className: "subtle", onclick }, "Restore"));
}

function renderRecoveryControls() {
  const classes = getClasses("removed");
  $("removed-panel").hidden = !classes.length;
  if (JSON.stringify(classes) !== renderedRemovedClasses) $("removed-classes").replaceChildren(...classes.map(createRemovedRow));
  renderedRemovedClasses = JSON.stringify(classes);
  const missingCount = getMissingMarks().length;
  $("missing-panel").hidden = !missingCount;
  $("missing-count").textContent = `${formatCount(missingCount, "mark")} on missing images`;
}

function describePrompts() {
  const { bank } = state.prompts;
  const sentences = [`Model: ${state.overview.model.name}.`];
  if (bank) sentences.push(`A ${bank.kind} bank from ${formatCount(bank.image_count, "image")}.`);
  if (bank?.tile_size) sentences.push(`Tiles of ${bank.tile_size} pixels.`);
  return sentences.join(" ");
}

subscribe(() => {
  const items = getExportedItems();
  const hasResults = state.image && !getLoadError();
  const isCountKnown = hasResults && getClasses().length && (items.length || !state.isDetecting);
  $("count").value = isCountKnown ? items.length.toLocaleString() : "–";
  $("count-caption").textContent = `${items.length === 1 ? "object" : "objects"} in this image`;
  $("new-class").placeholder = supportsPromptKind("text") ? "Type a name to detect" : "New class";
  $("prompts").textContent = describePrompts();
  $("fit").disabled = !state.prompts.bank;
  $("close-bank").hidden = !state.project.bank_key;
  renderRows(items);
  renderRecoveryControls();
});

$("add-class").onsubmit = (event) => {
  event.preventDefault();
  const name = $("new-class").value.trim();
  if (name) edits.addClass(name);
  event.target.reset();
  $("new-class").focus(); // Otherwise the next name would be typed as shortcuts.
};

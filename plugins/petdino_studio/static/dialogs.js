// The dialogs that open, save, fit, rank and run, and the progress of the server's jobs.

import { getJson, postJson } from "./api.js";
import { $, createElement } from "./dom.js";
import { recordUndoStep } from "./edits.js";
import { setImageOrder } from "./image-order.js";
import { state } from "./state.js";
import { refreshDetections, showImage, synchronizeProject } from "./sync.js";

const POLL_INTERVAL_MS = 200;
const FORMAT_TITLES = { coco: "COCO", yolo: "YOLO", voc: "VOC", labelme: "LabelMe", "label-studio": "Label Studio" };

function showResult(title, notes, ...elements) {
  $("result-title").textContent = title;
  $("result-body").replaceChildren(...notes.map((note) => createElement("p", {}, note)), ...elements);
  $("result-dialog").showModal();
}

const showError = (error) => showResult("Error", [error.message]);

function renderProgress({ description, completed, total }) {
  $("job-description").textContent = $("stop").disabled ? "Stopping" : description;
  $("job-count").textContent = total ? `${completed.toLocaleString()} of ${total.toLocaleString()}` : "";
  if (total) Object.assign($("job-progress"), { max: total, value: completed });
  else $("job-progress").removeAttribute("value");
  if (!$("job-dialog").open) $("job-dialog").showModal();
}

// Returns the running job's result, or null if it is cancelled. Throws if it fails.
async function waitForJob() {
  $("stop").disabled = false;
  try {
    while (true) {
      const job = await getJson("job");
      if (job.state === "failed") throw new Error(job.error);
      if (job.state !== "running") return job.result ?? null;
      renderProgress(job);
      await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    }
  } finally {
    $("job-dialog").close();
  }
}

async function showJobResult(title) {
  const result = await waitForJob();
  if (!result) return showResult("Stopped", ["Earlier exports are unchanged. A run keeps its finished images, and resumes from them."]);
  recordUndoStep(result.operations ?? []);
  await synchronizeProject();
  refreshDetections();
  if (result.ranked_ids) {
    setImageOrder(result.ranked_ids);
    showImage(0);
  }
  const countList = createElement("dl");
  for (const [name, count] of result.counts ?? []) countList.append(createElement("dt", {}, name), createElement("dd", {}, count));
  if (result.notes.length) showResult(title, result.notes, countList);
}

// A job must not start without this tab's edits.
async function saveProject() {
  await synchronizeProject();
  if (state.saveError) throw new Error(state.saveError);
}

async function runJob(path, body, title) {
  await saveProject();
  await postJson(path, body);
  await showJobResult(title);
}

async function saveBank(fields) {
  await saveProject();
  const { command } = await postJson("bank", fields);
  showResult("Bank saved", ["Use it on this folder, or on any other:"], createElement("pre", {}, command));
}

function initializeForm(name, defaultPath, onSubmit) {
  const dialog = $(`${name}-dialog`);
  const form = dialog.querySelector("form");
  const errorLabel = dialog.querySelector(".error");
  const submitButton = dialog.querySelector(".primary");
  form.path.value = defaultPath;
  $(`show-${name}`).onclick = () => {
    errorLabel.textContent = "";
    if (form.overwrite) form.overwrite.checked = false;
    dialog.showModal();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const data = new FormData(form);
    dialog.close();
    submitButton.disabled = true;
    try {
      await onSubmit({ path: data.get("path"), overwrite: data.has("overwrite"), formats: data.getAll("format") });
    } catch (error) {
      // The core's messages name command-line options.
      errorLabel.textContent = error.message.replace("--overwrite", "Overwrite").replace("--out", "folder");
      dialog.showModal();
    }
    submitButton.disabled = false;
  };
}

export function initializeDialogs() {
  const { overview } = state;
  for (const value of overview.formats) {
    const checkbox = createElement("input", { type: "checkbox", name: "format", value, checked: value === "coco" });
    $("formats").append(createElement("label", { className: "check" }, checkbox, FORMAT_TITLES[value] ?? value));
  }
  initializeForm("open", "", (fields) => runJob("open", fields, "Opened"));
  initializeForm("run", overview.run_directory, (fields) => runJob("run", fields, "Run finished"));
  initializeForm("save", overview.bank_path, saveBank);
  $("fit").onclick = () => runJob("fit", {}, "Fitted").catch(showError);
  $("order-by-value").onclick = () => runJob("rank", {}, "Images ranked").catch(showError);
  $("show-keys").onclick = () => $("keys-dialog").showModal();
  $("stop").onclick = () => postJson("cancel").then(() => ($("stop").disabled = true), showError);
  $("job-dialog").oncancel = (event) => event.preventDefault();
  for (const button of document.querySelectorAll(".cancel")) button.onclick = () => button.closest("dialog").close();
  if (overview.job.state === "running") showJobResult("Finished").catch(showError);
}

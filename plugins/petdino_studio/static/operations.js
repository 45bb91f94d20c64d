// Previews and inverts the operations of operations.py. The server alone resolves conflicts between tabs.

export const NO_ANNOTATIONS = { marks: [], done: false };

export function isSameMark(a, b) {
  const isSameBox = a.box.every((value, index) => value === b.box[index]);
  return isSameBox && a.kind === b.kind && a.class_id === b.class_id && a.crowd === b.crowd;
}

export const hasClassId = (definition, id) => definition.id === id || Boolean(definition.aliases?.includes(id));

function updateClass(project, { class_id: id }, changes) {
  project.classes = project.classes.map((other) => (hasClassId(other, id) ? { ...other, ...changes } : other));
}

function updateAnnotations(project, { image_id: id }, getChanges) {
  const annotations = project.annotations[id] ?? NO_ANNOTATIONS;
  project.annotations[id] = { ...annotations, ...getChanges(annotations.marks) };
}

const REDUCERS = {
  add_class(project, operation) {
    const { class_id: id, name } = operation;
    if (project.classes.some((other) => hasClassId(other, id))) updateClass(project, operation, { status: "active" });
    else project.classes = [...project.classes, { id, name, threshold: null }];
  },
  discard_class: (project, operation) => updateClass(project, operation, { status: "discarded" }),
  rename_class: (project, operation) => updateClass(project, operation, { name: operation.value }),
  set_class_status: (project, operation) => updateClass(project, operation, { status: operation.value }),
  set_threshold: (project, operation) => updateClass(project, operation, { threshold: operation.value }),
  set_bank: (project, operation) => (project.bank_key = operation.value),
  set_done: (project, operation) => updateAnnotations(project, operation, () => ({ done: operation.value })),
  add_mark(project, operation) {
    const isPresent = (marks) => marks.some((mark) => isSameMark(mark, operation.mark));
    updateAnnotations(project, operation, (marks) => (isPresent(marks) ? {} : { marks: [...marks, operation.mark] }));
  },
  remove_mark(project, operation) {
    const isKept = (mark) => !isSameMark(mark, operation.mark);
    updateAnnotations(project, operation, (marks) => ({ marks: marks.filter(isKept) }));
  },
};

// Returns a new project.
export function applyOperations(project, operations) {
  const result = { ...project, annotations: { ...project.annotations } };
  for (const operation of operations) REDUCERS[operation.type](result, operation);
  return result;
}

const INVERSE_TYPES = {
  add_class: "discard_class",
  discard_class: "add_class",
  add_mark: "remove_mark",
  remove_mark: "add_mark",
};

function invertOperation(operation) {
  const type = INVERSE_TYPES[operation.type];
  return type ? { ...operation, type } : { ...operation, value: operation.previous, previous: operation.value };
}

export const invertOperations = (operations) => operations.toReversed().map(invertOperation);

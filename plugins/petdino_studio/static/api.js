// Requests to the server. A failure throws an Error with a message for the user and the HTTP status, or 0 if none.

const token = new URLSearchParams(location.search).get("token") ?? "";
const commonParameters = [["token", token]];

// A server with another project rejects every later request.
export const setProjectId = (id) => commonParameters.push(["project", id]);

export const getApiUrl = (path, parameters = []) => `api/${path}?${new URLSearchParams([...commonParameters, ...parameters])}`;

export async function sendRequest(path, { parameters, ...options } = {}) {
  const response = await fetch(getApiUrl(path, parameters), options).catch(() => null);
  if (response?.ok) return response;
  const defaultMessage = response
    ? "The request failed; the studio's terminal has the details."
    : "The studio is not running. Start it again, and this page will reconnect.";
  const body = await response?.json().catch(() => null);
  throw Object.assign(new Error(body?.detail ?? defaultMessage), { status: response?.status ?? 0 });
}

export const getJson = async (path, parameters) => (await sendRequest(path, { parameters })).json();

export async function postJson(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

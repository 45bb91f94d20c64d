// Sends the form's image to /detect, and shows the response as text.

const form = document.querySelector("form");
const output = form.querySelector("pre");

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { image, query, token } = Object.fromEntries(new FormData(form));
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  output.textContent = "Detecting…";
  try {
    const response = await fetch(`detect?${new URLSearchParams(query)}`, { method: "POST", headers, body: image });
    output.textContent = `${response.status} ${response.statusText}\n${await response.text()}`;
  } catch (error) {
    output.textContent = String(error);
  }
});

// The search takes a leading dash to mean "without this word", so a flag would find nothing.
function dropDashes({ target }) {
  if (target.name === "query" && /(^|\s)-+\w/.test(target.value)) {
    target.value = target.value.replace(/(^|\s)-+(?=\w)/g, "$1");
  }
}
document.addEventListener("input", dropDashes, { capture: true });

// Compiles the shaders that the test serves, and reports each one's errors.

async function compileAll() {
  const adapter = await navigator.gpu.requestAdapter();
  const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
  const sources = await (await fetch("/shaders")).json();
  const errors = [];
  for (const code of sources) {
    const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
    const refusals = messages.filter((message) => message.type === "error");
    errors.push(refusals.map(({ lineNum, message }) => `line ${lineNum}: ${message}`).join("\n"));
  }
  return JSON.stringify(errors);
}

const body = await compileAll().catch((error) => `the page failed: ${error}`);
await fetch("/report", { method: "POST", body });

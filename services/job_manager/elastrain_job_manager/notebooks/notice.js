// Added to JupyterLab's page. It shows what the cluster has to say about the notebook.

(() => {
  const base = new URL(".", document.currentScript.src);
  const bar = document.createElement("div");
  const text = document.createElement("span");
  const keep = document.createElement("button");
  bar.role = "alert";
  bar.hidden = true;
  bar.style.cssText = "position: fixed; top: 32px; left: 20%; right: 20%; z-index: 100000; padding: 12px;" +
    "background: #fff3cd; color: #332701; border: 1px solid #d9a400; border-radius: 6px; font: 14px sans-serif";
  keep.textContent = "Keep it running";
  keep.style.marginLeft = "12px";
  keep.onclick = sayItIsUsed;
  bar.append(text, keep);
  document.body.append(bar);

  // Typing and clicking count as use, though they may reach no kernel.
  let wasUsed = false;
  for (const type of ["keydown", "pointerdown"]) addEventListener(type, () => (wasUsed = true), { capture: true });

  function sayItIsUsed() {
    wasUsed = false;
    return fetch(new URL("keep", base), { method: "POST" });
  }

  async function look() {
    try {
      if (wasUsed) await sayItIsUsed();
      const reply = await fetch(new URL("notice", base));
      const { notice, canKeep } = reply.ok ? await reply.json() : { notice: await reply.text() };
      [text.textContent, bar.hidden, keep.hidden] = [notice, !notice, !canKeep];
    } catch {
      // JupyterLab itself tells of a lost connection.
    }
    setTimeout(look, 2000);
  }
  look();
})();

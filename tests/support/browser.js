// Works the page from within, for the steps on the way to what a test is about. Real input costs far more.

(() => {
  const PATIENCE_MS = 30_000;
  const view = () => document.querySelector("[data-view]:not([hidden])");
  const send = fetch;

  function usable(node, name) {
    if (!node?.checkVisibility() || node.ariaDisabled === "true") throw new Error(`${name} cannot be used`);
    return node;
  }

  const named = (root, query, name) => [...root.querySelectorAll(query)].find((node) => node.textContent === name);

  const until = (condition) =>
    new Promise((resolve, reject) => {
      const check = () => condition() && (observer.disconnect(), resolve());
      const observer = new MutationObserver(check);
      observer.observe(document, { subtree: true, attributeFilter: ["hidden", "data-phase"] });
      setTimeout(reject, PATIENCE_MS, new Error(`still false: ${condition}`));
      check();
    });

  window.fetch = (url, options) => {
    if (options.body && url.includes("/v1/")) hands.posted.push(JSON.parse(options.body));
    return send(url, options);
  };

  window.hands = {
    posted: [],
    settle: () => until(() => view() && (view().dataset.phase ?? "idle") === "idle"),
    press: (name) => usable(named(view(), "button", name), name).click(),

    go(name) {
      named(document, "nav a", name).click();
      return until(() => view().ariaLabel === name);
    },

    fill(fields) {
      for (const [name, value] of Object.entries(fields)) {
        const field = usable(view().querySelector(`[name=${name}]`), name);
        field.value = value;
        field.dispatchEvent(new Event("input", { bubbles: true }));
      }
    },

    submit(fields) {
      hands.fill(fields);
      usable(view().querySelector("[data-part=submit]"), "submit").click();
    },
  };
})();

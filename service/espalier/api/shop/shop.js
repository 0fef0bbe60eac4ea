// The demo's storefront. The address says which page this is: `?item=ID`, `?cart`, `?q=WORDS`, or home.

import { Espalier } from "../espalier.js";

const espalier = new Espalier({ getToken: async () => (await askShop("token")).text() });
const address = new URLSearchParams(location.search);
const main = document.querySelector("main");
const fault = document.querySelector("#fault");
const CARD = { k: 6, fields: ["title", "category", "price"] };

async function home() {
  const pages = await espalier.recommendBatch([
    { ...CARD, shelf: "for_you", placement: "home" },
    { ...CARD, shelf: "trending", placement: "home-trending", exclude_history: false },
    { ...CARD, shelf: "again", placement: "home-again" },
  ]);
  return [
    address.has("ordered") ? element("p", { role: "status" }, "Thank you for your order.") : "",
    shelf("For you", "for_you", pages[0]),
    shelf("Trending", "trending", pages[1]),
    shelf("Buy again", "again", pages[2], "What you order will show here."),
  ];
}

async function search(query) {
  document.querySelector("input").value = query;
  const page = await pageOf({ query, k: 24, placement: "search", exclude_history: false });
  return [shelf(`Results for “${query}”`, "query", page, "Nothing matches.")];
}

async function product(id) {
  const { fields, available } = await espalier.item(id);
  const from = { recommendation_id: address.get("from") || undefined }; // The shelf that led here.
  espalier.send({ type: "view", item_id: id }, from).catch(report);
  const similar = await pageOf({ shelf: "similar", anchors: [id], placement: "product", exclude_history: false });
  const status = element("p", { role: "status", className: "quiet" }, available ? "" : "Sold out.");
  const add = button("Add to cart", "primary", async () => {
    status.textContent = "It is in your cart.";
    if (cart().includes(id)) return;
    setCart([...cart(), id]);
    await espalier.send({ type: "cart", item_id: id }, from);
  });
  const dislike = button("Not for me", "", async () => {
    await espalier.send({ type: "dislike", item_id: id });
    status.textContent = "No shelf will show it to you again.";
  });
  document.title = `${fields.title ?? id} · Demo shop`;
  return [
    element("h1", {}, fields.title ?? id),
    element("p", {}, [fields.brand, fields.category, price(fields)].filter(Boolean).join(" · ")),
    element("div", { className: "row" }, available ? add : "", dislike),
    status,
    shelf("Similar items", "similar", similar),
  ];
}

async function cartPage() {
  const gone = (error) => (error.code === "not_found" ? null : Promise.reject(error));
  const items = (await Promise.all(cart().map((id) => espalier.item(id).catch(gone)))).filter(Boolean);
  const ids = items.map((item) => item.id);
  setCart(ids);
  const heading = element("h1", { tabIndex: -1 }, "Your cart");
  if (!ids.length) return [heading, element("p", { className: "quiet" }, "It is empty.")];
  const line = ({ id, fields }) => {
    const remove = button("Remove", "", async () => {
      setCart(cart().filter((other) => other !== id));
      await show(cartPage());
      main.querySelector("h1").focus(); // The button that had the focus is gone.
    });
    remove.ariaLabel = `Remove ${fields.title ?? id}`;
    const name = element("a", { href: `?${new URLSearchParams({ item: id })}` }, fields.title ?? id);
    return element("li", { className: "row" }, name, element("b", {}, price(fields)), remove);
  };
  const order = button("Place the order", "primary", async () => {
    if (!cart().length) return;
    await askShop("checkout", JSON.stringify(cart()));
    setCart([]);
    location.assign("?ordered");
  });
  const together = await pageOf({ shelf: "together", anchors: ids, placement: "cart", exclude_history: false });
  return [
    heading,
    element("ul", { className: "lines" }, ...items.map(line)),
    order,
    shelf("Goes well with these", "together", together),
  ];
}

/** A page, or the error in its place: a shelf that fails must not take the rest with it. */
function pageOf(request) {
  return espalier.recommend({ ...CARD, ...request }).catch((error) => error);
}

function shelf(title, name, page, ifEmpty = "Nothing to show.") {
  const card = ({ id, fields }) => {
    const href = `?${new URLSearchParams({ item: id, from: page.recommendation_id })}`;
    const parts = [element("small", {}, fields.category ?? ""), element("span", {}, fields.title ?? id)];
    return element("li", {}, element("a", { href }, ...parts, element("b", {}, price(fields))));
  };
  let body = element("p", { className: "quiet" }, ifEmpty);
  if (page instanceof Error) body = element("p", { className: "fault" }, page.message);
  else if (page.items.length) body = element("ul", { className: "shelf" }, ...page.items.map(card));
  return element("section", { id: name }, element("h2", {}, title, " ", element("code", {}, name)), body);
}

function price(fields) {
  return fields.price?.toLocaleString("en", { style: "currency", currency: "USD" }) ?? "No price";
}

/** Children that are strings become text, never markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A second press does nothing while the first is at work. Disabling the button would lose the focus. */
function button(label, className, act) {
  let working;
  const onclick = () => (working ??= act().catch(report).finally(() => (working = undefined)));
  return element("button", { className, onclick }, label);
}

function cart() {
  return JSON.parse(sessionStorage.getItem("cart") ?? "[]");
}

function setCart(ids) {
  sessionStorage.setItem("cart", JSON.stringify(ids));
  document.querySelector("#cart").textContent = `Cart (${ids.length})`;
}

/** The shop's own server knows the visitor by a cookie. */
async function askShop(path, body) {
  const response = await fetch(path, { method: "POST", body });
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

function report(error) {
  fault.textContent = error.message;
}

async function show(parts) {
  await parts.then((made) => main.replaceChildren(...made), report);
  main.ariaBusy = "false";
}

function open() {
  setCart(cart());
  if (address.get("item")) return product(address.get("item"));
  if (address.has("cart")) return cartPage();
  return address.get("q")?.trim() ? search(address.get("q")) : home();
}

// Back may restore a page as it was left, and its shelves have moved on since.
addEventListener("pageshow", (event) => event.persisted && location.reload());
show(open());

"""Write a made-up shop's products and orders to the working directory, as Shopify exports them.

docs/start.md uses them. The shop is the same at every run, but its orders end on the day of the run.
"""

import csv
import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

# A customer keeps to one category, and mostly to one brand.
CATEGORIES = {
    "Clothing": ["Jacket", "Fleece", "Shirt", "Trousers", "Gloves"],
    "Camping": ["Tent", "Sleeping bag", "Stove", "Lantern", "Mat"],
    "Kitchen": ["Kettle", "Grinder", "Mug", "Teapot", "Tray"],
    "Garden": ["Planter", "Trowel", "Watering can", "Trellis", "Shears"],
}
BRANDS = ["Alder", "Birch", "Cedar", "Hazel", "Larch", "Rowan"]
CUSTOMERS = 200


@dataclass(frozen=True)
class Product:
    brand: str
    category: str
    title: str
    price: float

    @property
    def handle(self) -> str:
        return self.title.lower().replace(" ", "-")

    @property
    def sizes(self) -> dict[str, str]:
        """Each variant's size by its SKU. A product with no sizes has one variant."""
        if self.category == "Clothing":
            return {f"{self.handle}-{size}".upper(): size for size in "SML"}
        return {self.handle.upper(): "Default Title"}


def product_rows(product: Product, rng: random.Random) -> list[dict[str, object]]:
    """A row for each variant. Only the first has the product's own values."""
    rows: list[dict[str, object]] = [
        {
            "Handle": product.handle,
            "Option1 Value": size,
            "Variant SKU": sku,
            "Variant Inventory Tracker": "shopify",
            "Variant Inventory Qty": 0 if rng.random() < 0.1 else rng.randint(1, 40),
            "Variant Inventory Policy": "deny",
            "Variant Price": f"{product.price:.2f}",
        }
        for sku, size in product.sizes.items()
    ]
    rows[0] |= {
        "Title": product.title,
        "Vendor": product.brand,
        "Type": product.category,
        "Option1 Name": "Size" if len(rows) > 1 else "Title",
        "Published": "true",
        "Status": "active",
    }
    return rows


def order_rows(products: list[Product], rng: random.Random) -> list[dict[str, object]]:
    """A row for each line of an order, newest first."""
    now, orders = datetime.now(UTC), []
    for customer in range(1, CUSTOMERS + 1):
        favourite = rng.choice(products)
        liked = [product for product in products if product.category == favourite.category]
        weights = [8 if product.brand == favourite.brand else 1 for product in liked]
        for _ in range(rng.randint(1, 4)):
            basket = dict.fromkeys(rng.choices(liked, weights, k=rng.randint(1, 3)))
            orders.append((now - timedelta(days=rng.uniform(0, 80)), customer, basket))
    orders.sort(key=lambda order: order[0], reverse=True)
    return [
        {
            "Name": f"#{1000 + len(orders) - place}",
            "Email": f"customer{customer}@example.com",
            "Financial Status": "paid",
            "Created at": f"{time:%Y-%m-%d %H:%M:%S %z}",
            "Lineitem quantity": 1,
            "Lineitem name": product.title,
            "Lineitem price": f"{product.price:.2f}",
            "Lineitem sku": rng.choice(list(product.sizes)),
        }
        for place, (time, customer, basket) in enumerate(orders)
        for product in basket
    ]


def write(path: Path, rows: list[dict[str, object]]) -> None:
    with path.open("x", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {path}, with {len(rows):,} rows.")


def main() -> None:
    products_file, orders_file = Path("products_export.csv"), Path("orders_export.csv")
    if products_file.exists() or orders_file.exists():
        raise SystemExit("This folder has an export already, which may be a real one. Use an empty folder.")
    rng = random.Random(0)
    products = [
        Product(brand, category, f"{brand} {kind.lower()}", rng.randint(8, 90) - 0.1)
        for category, kinds in CATEGORIES.items()
        for kind in kinds
        for brand in BRANDS
    ]
    write(products_file, [row for product in products for row in product_rows(product, rng)])
    write(orders_file, order_rows(products, rng))


if __name__ == "__main__":
    main()

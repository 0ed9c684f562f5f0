"""What is particular to the product exports of Shopify and WooCommerce. Titles are `title_key`s."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hidc_tce_jax.data.names import title_key


class Shop(NamedTuple):
    name: str
    images: tuple[str, ...]  # An export has its photos under one of these titles,
    marks: tuple[str, ...]  # and one of these beside it.
    # An option, such as Color, has no column: a numbered slot holds its name and its value.
    slot: tuple[str, str]
    lists: dict[str, str]  # The separator of each column whose title matches a pattern.

    def separator(self, title: str) -> str:
        key = title_key(title)
        return next((sign for name, sign in self.lists.items() if re.fullmatch(name, key)), "")


# Shopify has renamed its columns, and both sets of titles are in use.
SHOPIFY = Shop(
    "Shopify",
    ("imagesrc", "productimageurl"),
    ("handle", "urlhandle"),
    ("Option{} Name", "Option{} Value"),
    {"tags": ",", ".*productmetafields.*": ";"},
)
WOOCOMMERCE = Shop(
    "WooCommerce",
    ("images",),
    ("parent", "attribute1name", "categories"),
    ("Attribute {} name", "Attribute {} value(s)"),
    {r"categories|tags|brands|attribute\d+values": ","},
)
IMAGE_TITLES = [*SHOPIFY.images, *WOOCOMMERCE.images]


def find_shop(keys: Sequence[str], image_key: str) -> Shop | None:
    shops = (shop for shop in (SHOPIFY, WOOCOMMERCE) if image_key in shop.images)
    return next((shop for shop in shops if set(shop.marks) & set(keys)), None)


def short_title(title: str) -> str:
    """Returns Color for Shopify's `Color (product.metafields.shopify.color-pattern)`."""
    return re.sub(r"(?i)\Wproduct\.metafields\.[\w.-]+\W\s*$", "", title)

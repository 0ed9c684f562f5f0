"""Shops' exports, as Shopify and WooCommerce write them, and other tables of products."""

import csv
import io

import pandas
import pytest
from etils import epath

from feature_extraction import InputError
from hidc_tce_jax.data.audit.findings import Findings
from hidc_tce_jax.data.audit.image_files import find_paths
from hidc_tce_jax.data.audit.rows import audit
from hidc_tce_jax.data.readers.products import split_photos
from hidc_tce_jax.data.readers.root import read_listing
from hidc_tce_jax.reporting.fill import Filler
from hidc_tce_jax.reporting.inspection import inspect_dataset
from hidc_tce_jax.settings import DataSettings

from ...support import write_images

OLD = "Handle,Title,Body (HTML),Type,Tags,Option1 Name,Option1 Value,Option2 Name,Option2 Value,"
NEW = (
    "URL handle,Title,Description,Type,Tags,Option1 name,Option1 value,Option2 name,Option2 value,"
)
OLD += "Image Src,Variant Image,Fabric (product.metafields.shopify.fabric),Status"
NEW += "Product image URL,Variant image URL,Fabric (product.metafields.shopify.fabric),Status"
SHOPIFY = """
tee,Tee,"<p>Soft,
light, cheap, good</p>",Shirt,"new, sale",Size,S,Color,Red,t1.jpg,red.jpg,cotton; silk,active
tee,,,,,,M,,Red,red.jpg,red.jpg,,
tee,,,,,,S,,Blue,,blue.jpg,,
tee,,,,,,,,,t2.jpg,,,
cap,Cap,,Hat,,Color,"Red, dark",,,c1.jpg,,,draft
cap,,,,,,,,,c2.jpg,,,
card,Gift card,,Gift,,Title,Default Title,,,,,,active
mug,Mug,,,,Title,Default Title,,,m1.jpg,,,active
mug,,,,,,,,,m2.jpg,,,
"""
WOOCOMMERCE = r"""ID,Type,SKU,Categories,Images,Parent,Attribute 1 name,Attribute 1 value(s),Attribute 1 visible,Attribute 1 global
11,variation,,,red.jpg,id:10,Color,Red,,0
10,variable,tee,"Tops > Tees, Sale","red.jpg, t1.jpg",,Color,"Blue, Red",1,0
12,variation,tee-b,,blue.jpg,tee,Color,Blue,,0
13,variation,,,,tee,Color,Blue,,0
20,simple,,"Cups\, Mugs","m1.jpg, m2.jpg",,Size,L,1,1
30,simple,cap,,c1.jpg,,,,,
"""  # noqa: E501


def listed(path, text=None, **keys):
    if text:
        path.write_text(text)
    return read_listing(DataSettings(root=str(path), **keys))


def labels(listing):
    return {r.image: [cell.replace("\x1f", "+") for cell in r.labels] for r in listing.rows}


def filled(listing, answers, ending=".csv"):
    """Takes answers by column and by any photo of their product."""
    target = listing.source.with_name(f"filled{ending}")
    filler = Filler(listing.table, epath.Path(target), "")
    numbers = {row.image: row.number for row in listing.rows}
    for index, cells in answers.items():
        filler.check(index, [value for values in cells.values() for value in values])
        filler.fill(index, {numbers[k]: (v, None) for k, v in cells.items()}, listing.rows)
    filler.write()
    return target


def changed_cells(old, new):
    before, after = (list(csv.DictReader(io.StringIO(path.read_text()))) for path in (old, new))
    rows = enumerate(zip(before, after, strict=True))
    return {(n, key): b[key] for n, (a, b) in rows for key in b if b[key] != a.get(key, "")}


@pytest.mark.parametrize("header", [OLD, NEW, NEW.replace("product.meta", "PRODUCT.META")])
def test_shopifys_photos_have_their_products_labels_and_their_variants_options(tmp_path, header):
    listing = listed(tmp_path / "t.csv", header + SHOPIFY, columns="Type,Tags,Color,Fabric")
    shirt = {"t1.jpg": "", "t2.jpg": "", "red.jpg": "Red", "blue.jpg": "Blue"}
    assert labels(listing) == {
        **{photo: ["Shirt", "new+sale", colour, "cotton+silk"] for photo, colour in shirt.items()},
        **{photo: ["Hat", "", "Red, dark", ""] for photo in ("c1.jpg", "c2.jpg")},
        **{photo: ["", "", "", ""] for photo in ("m1.jpg", "m2.jpg")},
    }
    assert listing.columns == ("Type", "Tags", "Color", "Fabric")
    assert {row.product for row in listing.rows} == {
        ("tee", (2, 4, 5, 6), (2,)),
        ("cap", (7, 8), ()),
        ("mug", (10, 11), ()),
    }
    assert listing.notices["products_without_photo"] == ["row 9: card"]
    active = listed(tmp_path / "t.csv", columns="Type", where="Status=active,Size!=M")
    assert set(labels(active)) == {*shirt, "m1.jpg", "m2.jpg"}


def test_woocommerces_variations_join_their_parent(tmp_path):
    listing = listed(tmp_path / "t.csv", WOOCOMMERCE, columns="Categories,Color")
    assert labels(listing) == {
        "red.jpg": ["Tops > Tees+Sale", "Red"],
        "t1.jpg": ["Tops > Tees+Sale", ""],
        "blue.jpg": ["Tops > Tees+Sale", "Blue"],
        **{photo: ["Cups, Mugs", ""] for photo in ("m1.jpg", "m2.jpg")},
        "c1.jpg": ["", ""],
    }
    assert {row.product.id: row.product.numbers for row in listing.rows} == {
        "tee": (3, 2, 4, 5),
        "id:20": (6,),
        "cap": (7,),
    }


@pytest.mark.parametrize("separator", ["", ",", ";"])
def test_the_audit_keeps_products_whole_and_leaves_out_a_photo_that_they_share(tmp_path, separator):
    text = WOOCOMMERCE + '40,grouped,set,Sets,"t1.jpg, s1.jpg",,,,,\n'
    settings = DataSettings(columns="Categories,Color", separator=separator)
    listing = listed(tmp_path / "t.csv", text, columns=settings.columns, separator=separator)
    rows, _ = audit(listing, settings, lambda _: {}, findings := Findings())
    assert {row.image: row.group for row in rows} == {
        **{"red.jpg": "tee", "blue.jpg": "tee", "m1.jpg": "id:20", "m2.jpg": "id:20"},
        **{"c1.jpg": "cap", "s1.jpg": "set"},
    }
    assert {row.labels[0] for row in rows} == {"Sale\x1fTops > Tees", "Cups, Mugs", "Sets", ""}
    assert not findings.faults
    assert findings.notices["shared_photos"][0].startswith("t1.jpg")


def test_a_misspelt_option_or_product_column_is_named(tmp_path):
    listing = listed(tmp_path / "t.csv", OLD + SHOPIFY, columns="Type,Colour")
    with pytest.raises(InputError, match=r"no value in Colour\. Did you mean Color"):
        audit(listing, DataSettings(columns="Type,Colour"), lambda _: {}, Findings())
    with pytest.raises(InputError, match=r"no column 'Handel'.*Did you mean Handle"):
        listed(tmp_path / "t.csv", columns="Type", product_column="Handel")


def test_a_value_goes_where_shopify_has_that_label(tmp_path):
    listing = listed(tmp_path / "t.csv", OLD + SHOPIFY, columns="Tags,Color,Fabric")
    answers = {
        0: {"m2.jpg": ["SALE", "new"], "t2.jpg": []},
        1: {"red.jpg": ["Pink"], "m2.jpg": ["red"]},
        2: {"c2.jpg": ["silk", "wool"]},
    }
    target = filled(listing, answers)
    assert changed_cells(tmp_path / "t.csv", target) == {
        **{(7, "Tags"): "sale,new", (0, "Tags"): "", (4, OLD.split(",")[-2]): "silk;wool"},
        **{(0, "Option2 Value"): "Pink", (1, "Option2 Value"): "Pink", (7, "Color"): "Red"},
    }
    found = labels(listed(target, columns="Color"))
    assert [found[name] for name in ("m1.jpg", "red.jpg", "blue.jpg")] == [
        ["Red"],
        ["Pink"],
        ["Blue"],
    ]


@pytest.mark.parametrize("ending", [".csv", ".xlsx", ".parquet", ".json"])
def test_a_new_attribute_takes_a_free_slot_of_woocommerce(tmp_path, ending):
    path, frame = tmp_path / f"t{ending}", pandas.read_csv(io.StringIO(WOOCOMMERCE), dtype=str)
    if ending == ".json":
        frame.to_json(path, orient="records")
    else:
        getattr(frame, f"to_{ending[1:].replace('xlsx', 'excel')}")(path, index=False)
    keys = {"columns": "Categories,Color,Size,Tags"}
    answers = {
        0: {"c1.jpg": ["Cups, Mugs", "Sale"], "m1.jpg": []},
        1: {"c1.jpg": ["Red"], "m1.jpg": ["Blue", "Red"]},
        2: {"c1.jpg": ["S"]},
        3: {"c1.jpg": ["a", "b"]},
    }
    target = filled(listed(path, **keys), answers, ending)
    found = labels(listed(target, **keys))
    assert found["c1.jpg"] == ["Cups, Mugs+Sale", "Red", "S", "a+b"]
    assert found["m2.jpg"] == ["", "Blue+Red", "L", ""]
    if ending == ".csv":
        cap = {key: text for (n, key), text in changed_cells(path, target).items() if n == 5}
        assert cap == {
            "Categories": r"Cups\, Mugs,Sale",
            "Tags": "a,b",
            **{"Attribute 1 name": "Color", "Attribute 1 value(s)": "Red"},
            **{"Attribute 1 visible": "1", "Attribute 1 global": "0"},
            **{"Attribute 2 name": "Size", "Attribute 2 value(s)": "S"},
            **{"Attribute 2 visible": "1", "Attribute 2 global": "1"},
        }


def test_a_saved_split_keeps_every_row_of_its_products_and_reads_alike(tmp_path):
    (tmp_path / "t.csv").write_text(OLD + SHOPIFY)
    write_images(
        tmp_path, [f"{name}.jpg" for name in ("t1", "t2", "red", "blue", "c1", "c2", "m1", "m2")]
    )
    columns, saved = "Type,Tags,Color", tmp_path / "out" / "split.csv"
    first = inspect_dataset(DataSettings(root=str(tmp_path / "t.csv"), columns=columns), str(saved))
    again = inspect_dataset(DataSettings(root=str(saved), columns=columns))
    assert (again["columns"], again["splits"]) == (first["columns"], first["splits"])
    assert list(pandas.read_csv(saved)["Handle"]) == ["tee"] * 4 + ["cap"] * 2 + ["mug"] * 2


def test_groups_are_products_only_if_none_has_labels_on_two_rows(tmp_path):
    path, keys = tmp_path / "t.csv", {"columns": "colour,type", "group_column": "sku"}
    text = "sku,image,colour,type\na,1.jpg,,\na,2.jpg,red,hat\nb,3.jpg,blue,\nb,4.jpg,,{}\n"
    once = listed(path, text.format(""), **keys)
    assert [row.labels for row in once.rows] == [("red", "hat")] * 2 + [("blue", "")] * 2
    assert labels(listed(path, **keys, product_column="none"))["1.jpg"] == ["", ""]
    own = listed(path, text.format("cap"), **keys)
    assert list(labels(own).values()) == [["", ""], ["red", "hat"], ["blue", ""], ["", "cap"]]
    assert not any(row.product for row in own.rows)
    assert labels(listed(path, **keys, product_column="sku"))["4.jpg"] == ["blue", "cap"]


def test_a_table_with_shopifys_titles_that_is_labelled_photo_by_photo_stays_so(tmp_path):
    text = "Handle,Image Src,colour\na,1.jpg,red\na,2.jpg,blue\nb,3.jpg,red\nb,4.jpg,\n"
    keys = {"columns": "colour", "image_column": "Image Src", "group_column": "Handle"}
    rows = listed(tmp_path / "t.csv", text, **keys).rows
    assert [(*row.labels, row.product) for row in rows] == [
        (c, None) for c in ("red", "blue", "red", "")
    ]


def test_a_table_that_repeats_its_products_labels_is_filled_on_every_row(tmp_path):
    text = "sku,image,colour\na,1.jpg,red\na,2.jpg,red\nb,3.jpg,\nb,4.jpg,\n"
    listing = listed(tmp_path / "t.csv", text, columns="colour", product_column="sku")
    target = filled(listing, {0: {"4.jpg": ["blue"]}})
    assert changed_cells(tmp_path / "t.csv", target) == {
        (2, "colour"): "blue",
        (3, "colour"): "blue",
    }


@pytest.mark.parametrize(
    ("cell", "photos"),
    [
        *[(f"a.jpg{gap}b c.PNG", ["a.jpg", "b c.PNG"]) for gap in (", ", ",", "|", " ; ", "\n")],
        ("http://s/a?v=1 https://s/w_2,h_3/b.jpg", ["http://s/a?v=1", "https://s/w_2,h_3/b.jpg"]),
        (r"http://s/a\,b.jpg, http://s/c.jpg,", ["http://s/a,b.jpg", "http://s/c.jpg"]),
        ('["a.jpg", "b.jpg"]', ["a.jpg", "b.jpg"]),
        *[(one, [one]) for one in ("red, big.jpg", "http://s/a.jpg;w=2", "[1]", "1,5", "a .jpg")],
    ],
)
def test_a_cell_may_name_several_photos(cell, photos):
    assert split_photos(cell) == photos


def test_a_link_takes_neither_anothers_file_nor_one_outside_the_folder(tmp_path):
    write_images(tmp_path, ["outside.jpg", *(f"in/{name}.jpg" for name in "abcd")])
    found = {"http://s/a.jpg?v=1": "a.jpg", "https://s/a.jpg?v=2": "a.jpg"}
    found |= {"https://s/d.jpg?d=400x400": "d.jpg", "https://s/e%20f.jpg?v=1": "e f.jpg?v=1"}
    (tmp_path / "in" / "e f.jpg?v=1").touch()
    lost = ["http://s/b.jpg?id=1", "http://s/b.jpg?id=2", "http://s/c.jpg", "http://t/c.jpg"]
    lost += ["http://s/..%2Foutside.jpg", f"http://s/{tmp_path}/outside.jpg", "http://[s/x.jpg"]
    paths = find_paths(epath.Path(tmp_path / "in"), [*found, *lost], True)
    assert paths == found | {link: link for link in lost}

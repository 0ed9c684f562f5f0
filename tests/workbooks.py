"""Workbooks written part by part, for what openpyxl would not write."""

import re
import zipfile

_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"


def write_raw_book(path, body, strings=(), prefix=""):
    """`body` is the XML inside the one worksheet, and `prefix` that of its namespace."""
    space = f"xmlns:{prefix[:-1]}" if prefix else "xmlns"
    sheet = re.sub(r"<(/?)", rf"<\1{prefix}", f'<worksheet {space}="{_MAIN}">{body}</worksheet>')
    kinds = {"workbook": "sheet.main", "sheet": "worksheet", "strings": "sharedStrings"}
    types = (
        f'<Override PartName="/xl/{k}.xml" ContentType="{_TYPE}.{v}+xml"/>'
        for k, v in kinds.items()
    )

    shared = "".join(f"<si><t>{text}</t></si>" for text in strings)

    def links(kind, target):
        link = f'<Relationship Id="r1" Type="{_LINKS}/{kind}" Target="{target}"/>'
        return f'<Relationships xmlns="{_PACKAGE}/relationships">{link}</Relationships>'

    parts = {
        "[Content_Types].xml": f'<Types xmlns="{_PACKAGE}/content-types">{"".join(types)}</Types>',
        "_rels/.rels": links("officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": links("worksheet", "sheet.xml"),
        "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_LINKS}"><sheets>'
        '<sheet name="Labels" sheetId="1" r:id="r1"/></sheets></workbook>',
        "xl/sheet.xml": sheet,
        "xl/strings.xml": f'<sst xmlns="{_MAIN}">{shared}</sst>',
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def parts_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}

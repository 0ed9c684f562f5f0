"""Figures as the papers print them, in percent. Nothing here was measured by this project.

A row has UT-Zappos's figures and then MIT-States's, in the order that the comment above it gives.
They are text, to keep their digits. An ablation's row is keyed by its variant, and has its label.
"""

# Closed, Open, H-mean.
HIDC_TABLE2 = {
    "table2_row1": ("cls", "39.0 4.8 8.6", "12.6 2.3 3.9"),
    "table2_row2": ("cls, conc", "42.1 5.3 9.5", "13.3 2.5 4.2"),
    "table2_row3": ("cls, conc, comp", "50.6 47.2 48.8", "15.0 12.3 13.5"),
    "table2_row4": ("cls, conc, comp, rec", "52.3 47.3 49.7", "14.7 13.0 13.8"),
    "table2_row5": ("cls, conc, comp, adaptive", "52.4 51.5 52.0", "15.2 14.3 14.7"),
    "table2_row6": ("all", "53.4 51.5 52.4", "15.4 14.6 15.0"),
}
# Closed, Open, H-mean, attribute, object.
HIDC_TABLE3 = {
    "table3_quintuplet": ("quintuplet", "52.7 47.1 49.7 51.1 77.4", "14.6 12.2 13.3 20.4 25.8"),
    "table2_row6": ("composition", "53.4 51.5 52.4 55.8 77.6", "15.4 14.6 15.0 22.6 26.9"),
}
# Closed, Open, H-mean.
HIDC_TABLE4 = {
    "visprod_svm": ("46.8 4.1 7.5", "11.1 2.4 3.9"),
    "analogous_attr": ("18.3 3.5 5.9", "1.4 0.2 0.4"),
    "redwine": ("40.3 2.1 4.0", "12.5 3.1 5.0"),
    "labelembed": ("25.8 5.2 8.7", "13.4 3.3 5.3"),
    "labelembed_plus": ("37.4 9.4 15.0", "14.8 5.7 8.2"),
    "attr_as_op": ("33.2 23.4 27.5", "12.0 11.4 11.7"),
    "advfg": ("52.1 48.4 50.2", "13.9 12.3 13.1"),
    "hidc": ("53.4 51.5 52.4", "15.4 14.6 15.0"),
}
# Closed unseen, open unseen, open seen, unseen HM, all HM.
TCE_TABLE1 = {
    "visprod_mlp": ("7.24 7.22 55.71 7.22 12.78", "3.17 3.07 19.12 3.11 5.29"),
    "labelembed_plus": ("15.61 15.49 49.46 15.54 23.59", "5.56 5.32 11.48 5.43 7.27"),
    "attr_as_op": ("26.81 25.85 33.04 26.32 29.01", "12.45 10.77 2.54 11.54 4.11"),
    "taskmod": ("21.65 15.97 32.14 18.38 21.33", "3.94 3.69 15.45 3.81 5.95"),
    "advfg": ("31.15 29.84 33.43 30.48 31.53", "8.68 7.32 5.71 7.94 6.41"),
    "pairae": ("19.72 19.14 32.55 19.42 24.10", "4.56 4.24 14.39 4.39 6.55"),
    "hidc": ("17.92 17.34 58.16 17.62 26.71", "8.20 6.75 9.45 7.40 7.87"),
    "tce": ("31.36 30.68 42.52 31.01 35.64", "12.46 11.55 8.27 11.99 9.64"),
}
# AUC over 100 bins, attribute, object.
TCE_TABLE2 = {
    "visprod_mlp": ("28.92 41.48 66.51", "1.96 18.83 25.21"),
    "labelembed_plus": ("26.29 40.18 70.89", "1.91 17.91 22.31"),
    "attr_as_op": ("27.04 36.61 68.36", "1.93 18.11 22.33"),
    "taskmod": ("26.54 44.44 64.44", "1.17 17.13 24.29"),
    "advfg": ("27.82 40.97 68.18", "2.18 17.95 21.11"),
    "pairae": ("28.48 39.37 66.67", "1.96 17.36 26.12"),
    "hidc": ("30.79 45.26 70.01", "2.00 16.97 22.54"),
    "tce": ("31.95 44.73 71.18", "2.23 19.13 26.35"),
}
# Attribute, object, open unseen, open seen, all HM.
TCE_TABLE3 = {
    "table3_row1": ("tri", "42.27 69.80 17.13 50.34 25.56", "18.62 24.91 6.21 12.66 8.33"),
    "table3_row2": ("tri, cls", "45.16 68.57 26.22 44.18 32.90", "17.40 21.27 9.90 2.15 3.53"),
    "table3_row3": ("tri, cls, rec", "43.17 68.61 21.16 47.99 29.37", "18.52 26.11 8.93 9.11 9.01"),
    "table3_row4": (
        "tri, cls, rec, op",
        "43.76 70.41 24.59 46.91 32.26",
        "18.67 26.41 9.48 8.81 9.13",
    ),
    "table3_row5": (
        "tri, rec, op, rvc",
        "39.77 66.27 6.77 56.21 12.08",
        "15.52 25.14 4.27 13.72 6.51",
    ),
    "table3_row6": ("all", "44.73 70.35 30.68 42.52 35.64", "19.13 26.35 11.55 8.27 9.64"),
}
# Standard AUC, best HM, best seen, best unseen, with a frozen ResNet-18; by the source that
# prints them, which mostly quotes earlier papers.
LITERATURE = {
    "DeCa": {
        "redwine": ("27.1 41.0 57.3 62.3", "2.4 11.6 20.7 17.9"),
        "labelembed_plus": ("25.7 40.6 53.0 61.9", "2.0 10.7 15.0 20.1"),
        "attr_as_op": ("25.9 40.8 59.8 54.2", "1.6 9.9 14.3 17.4"),
        "taskmod": ("29.3 45.0 58.7 60.0", "2.9 13.0 20.2 20.1"),
        "symnet": ("23.4 40.4 49.8 57.4", "3.0 16.1 24.4 25.2"),
        "compcos": ("28.7 43.1 59.8 62.5", "4.5 16.4 25.3 24.6"),
        "cge": ("26.4 41.2 56.8 63.6", "5.1 17.2 28.7 25.3"),
        "deca": ("31.6 46.3 62.7 63.1", "5.3 18.2 29.8 25.2"),
    },
    "SymNet README": {"pairae": ("", "2.3 11.2 24.8 13.4")},
    "TOMCAT": {
        "SCEN": ("32.0 47.8 63.5 63.1", "5.3 18.4 29.9 25.2"),
        "OADis": ("30.0 44.4 59.5 65.5", "5.9 18.9 31.1 25.6"),
        "CANet": ("33.1 47.3 61.0 66.3", "5.4 17.9 29.0 26.2"),
    },
}

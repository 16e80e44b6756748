//! Random expressions. Most are of the sort that their place wants, and some are not.

use std::{fs, path::Path};

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

/// In a pattern, `«S»` stands for a string, `N` a number, `I` a small whole one, `B` a bool, `L` a list, `W` a list of strings,
/// `M` a map and `A` anything. `«Q»` is the inside of a quoted template and `«H»` that of a heredoc. `«k»` and `«v»` are a
/// loop's variables, which the parts after them see.
const STRINGS: &[&str] = &[
    "\"«Q»\"",
    "\"«Q»\"",
    "\"«Q»\"",
    "<<EOT\n«H»\nEOT\n",
    "<<-EOT\n«H»\n  EOT\n",
    "<<-EOT\n    «H»\n    «H»\n    EOT\n",
    "«F»",
    "upper(«S»)",
    "lower(«S»)",
    "chomp(«S»)",
    "trimspace(«S»)",
    "trim(«S», «S»)",
    "trimprefix(«S», «S»)",
    "trimsuffix(«S», «S»)",
    "replace(«S», «S», «S»)",
    "substr(«S», «I», «I»)",
    "indent(«I», «S»)",
    "join(«S», «W»)",
    "join(\",\", «W», «L»)",
    "sha256(«S»)",
    "base64encode(«S»)",
    "base64decode(base64encode(«S»))",
    "base64decode(«S»)",
    "basename(«S»)",
    "dirname(«S»)",
    "jsonencode(«A»)",
    "tostring(«A»)",
    "tostring(«N»)",
    "coalesce(«S», «A»)",
    "format(\"%s|%5s|%-05s\", «S», «S», «S»)",
    "format(\"%d %04d %-4d%%\", «I», «I», «N»)",
    "format(\"%v\", «A»)",
    "format(\"%8v|%q\", «N», «S»)",
    "format(\"%6t %07v\", «B», «A»)",
    "format(«S», «A»)",
    "«B» ? «S» : «A»",
    "element(«W», «I»)",
    "sensitive(«S»)",
];
const NUMBERS: &[&str] = &[
    "«N» + «N»",
    "«N» - «N»",
    "«N» * «N»",
    "«N» / «N»",
    "«N» % «N»",
    "-«N»",
    "(«N»)",
    "(«N»)",
    "«I»",
    "abs(«N»)",
    "ceil(«N»)",
    "floor(«N»)",
    "max(«N», «N»)",
    "min(«N», «N», «S»)",
    "max(range(1, 4)...)",
    "length(«S»)",
    "length(«L»)",
    "length(«M») / length(«S»)",
    "length(«L») * length(«S») % length(«S»)",
    "tonumber(«S»)",
    "tonumber(tostring(«N»))",
    "«B» ? «N» : «N»",
];
const BOOLS: &[&str] = &[
    "«B» && «B»",
    "«B» || «B»",
    "!«B»",
    "(«B»)",
    "«N» < «N»",
    "«N» >= «N»",
    "«N» <= «I»",
    "«I» > «N»",
    "«N» == «N»",
    "(«A») == («A»)",
    "(«L») != («L»)",
    "«W» == «W»",
    "contains(«L», «A»)",
    "contains(«W», «S»)",
    "startswith(«S», «S»)",
    "endswith(«S», «S»)",
    "tobool(«A»)",
    "fileexists(«S»)",
];
const LISTS: &[&str] = &[
    "[«A», «A»]",
    "[«N», «N», «I»]",
    "[«M», «M»,]",
    "[«L», «L»]",
    "«W»",
    "tolist(«L»)",
    "toset(«L»)",
    "toset([«N», «I», «I»])",
    "concat(«L», «L»)",
    "concat(tolist(«L»), tolist(«L»))",
    "flatten(«L»)",
    "distinct(«L»)",
    "reverse(«L»)",
    "values(«M»)",
    "range(«I»)",
    "range(«I», «N»)",
    "range(«I», «I», «N»)",
    "[for «v» in «L» : «A»]",
    "[for «k», «v» in «M» : [«A», «A»] if «B»]",
    "[for «k», «v» in toset(«W») :\n«S»]",
    "(«B» ? «L» : «L»)",
    "(«B» ? «W» : [])",
    "(«A»)[*]",
    "(«L»)[*].a",
    "(«L»).*.a",
    "[«M», «M»][*].b[0]",
];
const WORDS: &[&str] = &[
    "[«S», «S», «S»]",
    "[«S», «I»]",
    "split(«S», «S»)",
    "sort(«W»)",
    "compact(«W»)",
    "compact([«S», «A»])",
    "keys(«M»)",
    "toset(«W»)",
    "tolist(«W»)",
    "distinct(«W»)",
    "[for «v» in «W» : «S»]",
];
const MAPS: &[&str] = &[
    "{a = «A», b = «A»}",
    "{b = «S», \"a\" : «N»}",
    "{\n  a = «L» # first\n  («S») = «L»\n}",
    "{z = «I», B = «I», null = «I»}",
    "tomap(«M»)",
    "merge(«M», «M»)",
    "merge(tomap(«M»), tomap(«M»), «A»)",
    "zipmap([«S», «S»], [«A», «A»])",
    "zipmap(«W», tolist(«W»))",
    "{for «v» in «W» : «S» => «A»...}",
    "{for «k», «v» in «M» :\n«S» => «B» ?\n«A» : «A» if «B»}",
    "{for «k», «v» in «M» : k => v}",
    "(«B» ? «M» : «M»)",
    "jsondecode(jsonencode(«M»))",
];
const ANYTHING: &[&str] = &[
    "lookup(«M», \"a\", «A»)",
    "lookup(«M», «S»)",
    "(«M»).a",
    "(«M»)[«S»]",
    "(«L»)[«I»]",
    "(«L»).0",
    "element(«L», «I»)",
    "coalesce(«A», «A»)",
    "(«B» ? «A» : «A»)",
    "(«B» ? «A» : null)",
    "jsondecode(«S»)",
    "\"${«A»}\"",
];

const LEAF_STRINGS: &[&str] = &[
    "",
    "a",
    "b",
    "a",
    "a,b",
    ",",
    " a b ",
    "A\\nb\\n",
    "a\\r\\n",
    "/",
    "/a/b/",
    "a/../b//c",
    "..",
    "1",
    "010",
    "1.50",
    "-3",
    "1e3",
    "true",
    "0",
    "é",
    "e\\u0301",
    "straße",
    "İΣ",
    "👨‍👩‍👧x",
    "<&>",
    "\\\"q\\\"",
    "C:\\\\new",
    "\\u00a0\\t",
    "\\u0001\\u2028",
    "YWJj",
    "%s",
    "%v%%",
    "{\\\"a\\\": [1.0, null]}",
    "$${x}",
];
const LEAF_NUMBERS: &[&str] = &[
    "0",
    "1",
    "2",
    "3",
    "7",
    "10",
    "100",
    "0.1",
    "0.2",
    "1.1",
    "2.5",
    "1.0",
    "4.35",
    "1e3",
    "1e21",
    "1e-7",
    "9007199254740993",
    "12345678.5",
    "0.00001",
];
const LEAF_WHOLE: &[&str] = &["0", "1", "1", "2", "3", "5", "-1", "-2"];
const TEXTS: &[&str] =
    &["a", "b c", " ", "  ", "\t", "$", "%", "$$", "$${x}", "%%{y}", "$$${z}", "~", "}", "é", "#", "EOTx"];
const DIRECTIVES: &[&str] = &[
    "${«~»«S»«~»}",
    "${«~» «N» «~»}",
    "${«A»}",
    "%{«~» if «B» «~»}«T»%{«~» endif «~»}",
    "%{«~» if «B» }«T»%{«~» else «~»}«T»%{ endif «~»}",
    "%{«~» for «v» in «W» «~»}«T»%{«~» endfor «~»}",
    "%{ for «k», «v» in «M» «~»}${k}«T»%{ endfor }",
];

pub struct Generator<'a> {
    dice: StdRng,
    /// For template files.
    dir: &'a Path,
    files: usize,
    /// The loop variables in sight.
    variables: Vec<&'static str>,
    is_quoted: bool,
}

impl<'a> Generator<'a> {
    pub fn new(dice: StdRng, dir: &'a Path) -> Self {
        Self { dice, dir, files: 0, variables: Vec::new(), is_quoted: false }
    }

    pub fn expression(&mut self) -> String {
        let (sort, depth) = (self.pick(&["S", "S", "S", "N", "B", "L", "M", "A"]), self.dice.random_range(1..=3));
        self.part(sort, depth)
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices.choose(&mut self.dice).unwrap()
    }

    fn fill(&mut self, pattern: &str, depth: u32) -> String {
        let (outer, mut declared, mut text) = (self.variables.len(), Vec::new(), String::new());
        for (index, piece) in pattern.split(['«', '»']).enumerate() {
            text += &match piece {
                _ if index % 2 == 0 => piece.to_owned(),
                "k" | "v" => {
                    declared.push(if piece == "k" { "k" } else { "v" });
                    piece.to_owned()
                }
                "~" => self.pick(&["", "~"]).to_owned(),
                // The first part after them is the collection, which does not see them.
                sort => {
                    let part = self.part(sort, depth);
                    self.variables.append(&mut declared);
                    part
                }
            };
        }
        self.variables.truncate(outer);
        text
    }

    fn template(&mut self, is_quoted: bool, depth: u32) -> String {
        let (outer, mut text) = (std::mem::replace(&mut self.is_quoted, is_quoted), String::new());
        for _ in 0..self.dice.random_range(0..6) {
            let piece = match self.dice.random_range(0..10) {
                0..3 => self.pick(TEXTS).to_owned(),
                3..6 if is_quoted => self.pick(&["\\n", "\\n  ", " ", "\\\\n", "\\\"", "\\t"]).to_owned(),
                3..6 => self.pick(&["\n", "\n  ", "\n    ", "\n      ", "\n\n", " \n", "\\n", "\""]).to_owned(),
                _ => {
                    let directive = self.pick(DIRECTIVES);
                    self.fill(directive, depth)
                }
            };
            // Together they would be an escape, and leave the rest of a directive as text.
            if text.ends_with(['$', '%']) && piece.starts_with(['$', '%']) {
                text.push('.');
            }
            text += &piece;
        }
        self.is_quoted = outer;
        if text.ends_with('%') { text + "." } else { text }
    }

    fn template_file(&mut self, depth: u32) -> String {
        let outer = std::mem::replace(&mut self.variables, vec!["x"]);
        let text = self.template(false, depth).replace("sensitive(", "tostring(");
        (self.variables, self.files) = (outer, self.files + 1);
        let path = self.dir.join(self.files.to_string());
        fs::write(
            &path,
            if self.files.is_multiple_of(4) { format!("\u{feff}{}", text.replace('\n', "\r\n")) } else { text },
        )
        .unwrap();
        let pattern = if self.files.is_multiple_of(5) {
            format!("file({path:?})")
        } else {
            format!("templatefile({path:?}, {{x = «S»}})")
        };
        self.fill(&pattern, depth)
    }

    fn leaf(&mut self, sort: &str) -> String {
        if !self.variables.is_empty() && ["S", "A"].contains(&sort) && self.dice.random_bool(0.6) {
            return self.pick(&self.variables.clone()).to_owned();
        }
        let pattern = match sort {
            "S" => return format!("\"{}\"", self.pick(LEAF_STRINGS)),
            "N" => self.pick(LEAF_NUMBERS),
            "I" => self.pick(LEAF_WHOLE),
            "B" => self.pick(&["true", "false"]),
            "L" => self.pick(&[
                "[]",
                "[«I», «N»]",
                "[«S», «I»]",
                "[{a = «I»}, {a = «S»}]",
                "[«B», «B»]",
                "[«W», «W»]",
                "[«S», null]",
            ]),
            "W" => self.pick(&["[]", "[«S»]", "[«S», «S»]", "[\"b\", \"a\", \"b\"]"]),
            "M" => self.pick(&["{}", "{b = «I», a = «I»}", "{a = «S», b = «W»}", "{c = «S», a = «N»}", "{a = «B»}"]),
            _ => self.pick(&["«S»", "«S»", "«N»", "«I»", "«B»", "«L»", "«M»", "null"]),
        };
        self.fill(pattern, 0)
    }

    fn part(&mut self, sort: &str, depth: u32) -> String {
        let patterns = match sort {
            "Q" | "H" => return self.template(sort == "Q", depth),
            "T" if depth == 0 => return self.fill(if self.is_quoted { " ${«S»}\\n " } else { "\n  ${«S»}\n  " }, 0),
            "T" => return self.template(self.is_quoted, depth - 1),
            "F" => return self.template_file(depth),
            _ if self.dice.random_bool(0.02) => return self.leaf("A"),
            _ if depth == 0 || sort == "I" || self.dice.random_bool(0.2) => return self.leaf(sort),
            "S" => STRINGS,
            "N" => NUMBERS,
            "B" => BOOLS,
            "L" => LISTS,
            "W" => WORDS,
            "M" => MAPS,
            _ => [STRINGS, NUMBERS, BOOLS, LISTS, MAPS, ANYTHING, ANYTHING][self.dice.random_range(0..7)],
        };
        let pattern = self.pick(patterns);
        let part = self.fill(pattern, depth - 1);
        // A heredoc's last line end would end an object's field.
        if part.ends_with('\n') { format!("({part})") } else { part }
    }
}

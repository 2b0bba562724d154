//! What a column of labels means.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kiln_hub::{Result, refuse};

use crate::Examples;
use crate::table::Cell;

const MOST_LABELS: usize = 10_000;
const SEPARATORS: [char; 3] = ['|', ';', ','];

/// How many labels a row has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// One of several classes.
    Single,
    /// Any number of them.
    Multi,
    /// A number.
    Regression,
}

/// The labels of a task.
#[derive(Clone, Debug)]
pub struct Labels {
    /// How many a row has.
    pub kind: Kind,
    /// Each class, or the one value of a regression.
    pub names: Vec<String>,
    indices: HashMap<String, usize>,
}

/// What two spellings of one label share: `Spam ` is `spam`, and `1.0` is `1`.
fn key(name: &str) -> String {
    let name = name.trim();
    number(name)
        .filter(|number| number.abs() < 1e15)
        .map_or_else(|| name.to_lowercase().replace(' ', "_"), |number| number.to_string())
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// The labels in a cell that may have several: `a|b`, `a; b`, `a,b` or `['a', 'b']`.
fn items(cell: &Cell) -> Vec<&str> {
    match cell {
        Cell::List(items) => items.iter().map(|item| item.trim()).collect(),
        Cell::Text(text) => {
            let text = text.trim().trim_start_matches('[').trim_end_matches(']');
            let separator =
                SEPARATORS.into_iter().find(|&separator| text.contains(separator)).unwrap_or(',');
            text.split(separator)
                .map(|item| item.trim().trim_matches(['\'', '"']))
                .filter(|item| !item.is_empty())
                .collect()
        }
    }
}

fn flag(text: &str) -> Option<f32> {
    match key(text).as_str() {
        "1" | "true" | "yes" => Some(1.0),
        "0" | "false" | "no" => Some(0.0),
        _ => None,
    }
}

/// The length of the lists, if all are one flag for each label and not the labels' numbers.
fn flags_in_each<'a>(mut cells: impl Iterator<Item = &'a Cell> + Clone) -> Option<usize> {
    let len = items(cells.clone().next()?).len();
    let are_flags =
        |cell| items(cell).len() == len && items(cell).into_iter().all(|item| flag(item).is_some());
    (len > 1 && cells.all(are_flags)).then_some(len)
}

impl Labels {
    /// Labels with these `names`. A table may also give a label by its place among them, unless a
    /// name is itself a number.
    pub fn new(kind: Kind, names: Vec<String>) -> Result<Self> {
        let mut indices = HashMap::new();
        for (index, name) in names.iter().enumerate() {
            if indices.insert(key(name), index).is_some() {
                refuse!("labels has {name:?} twice. Name each label once.");
            }
        }
        if names.iter().all(|name| number(name).is_none()) {
            indices.extend((0..names.len()).map(|index| (index.to_string(), index)));
        }
        let fewest = if kind == Kind::Single { 2 } else { 1 };
        if !(fewest..=if kind == Kind::Regression { 1 } else { MOST_LABELS }).contains(&names.len())
        {
            let some = &names[..names.len().min(3)];
            refuse!(
                "there are {} labels, such as {some:?}. A classifier takes 2 to {MOST_LABELS}, and a regression one. Check the column in label=, or set problem=.",
                names.len()
            );
        }
        Ok(Self { kind, names, indices })
    }

    /// The labels that occur in `examples`: numbers in their order, then names in the alphabet's.
    pub fn of(examples: &Examples, kind: Option<Kind>) -> Result<Self> {
        let (columns, cells) =
            (&examples.columns.label, examples.label_cells()?.map(|cells| &cells[0]));
        let kind = kind.map_or_else(|| Self::kind_of(examples), Ok)?;
        if kind == Kind::Regression || columns.len() > 1 {
            return Self::new(kind, columns.clone());
        }
        if let Some(len) = flags_in_each(cells.clone()).filter(|_| kind == Kind::Multi) {
            return Self::new(kind, (0..len).map(|index| index.to_string()).collect());
        }
        // Of a label's spellings, the commonest is its name.
        let mut spellings = BTreeMap::<String, BTreeMap<&str, usize>>::new();
        for cell in cells {
            let names = match cell {
                Cell::Text(text) if kind == Kind::Single => vec![text.trim()],
                _ => items(cell),
            };
            for name in names.into_iter().filter(|name| !name.is_empty()) {
                *spellings.entry(key(name)).or_default().entry(name).or_default() += 1;
            }
        }
        let name = |(key, counts): (String, BTreeMap<&str, usize>)| match counts
            .into_iter()
            .max_by_key(|&(_, count)| count)
        {
            Some((name, _)) if number(name).is_none() => name.into(),
            _ => key,
        };
        let mut names: Vec<String> = spellings.into_iter().map(name).collect();
        let order = |name: &String| number(name).unwrap_or(f64::INFINITY);
        names.sort_by(|a, b| order(a).total_cmp(&order(b)));
        // This order is kiln's own, so a number in another file cannot mean a place in it.
        let indices = names.iter().map(|name| key(name)).zip(0..).collect();
        Ok(Self { indices, ..Self::new(kind, names)? })
    }

    /// Lists make several labels a row, and fractions a regression.
    pub fn kind_of(examples: &Examples) -> Result<Kind> {
        let mut texts = Vec::new();
        for cells in examples.label_cells()? {
            match cells {
                [Cell::Text(text)]
                    if !(text.trim().starts_with('[') && text.trim().ends_with(']')) =>
                {
                    texts.push(text.trim())
                }
                _ => return Ok(Kind::Multi),
            }
        }
        let distinct: BTreeSet<_> = texts.iter().copied().filter(|text| !text.is_empty()).collect();
        let numbers: Vec<_> = distinct.iter().filter_map(|text| number(text)).collect();
        // A stray word among numbers is reported as such, and does not turn them all into classes.
        if 2 * numbers.len() > distinct.len() && numbers.iter().any(|number| number.fract() != 0.0)
        {
            return Ok(Kind::Regression);
        }
        let Some(row) = texts.iter().position(|text| text.contains(SEPARATORS)) else {
            return Ok(Kind::Single);
        };
        let mut pieces: Vec<_> =
            distinct.iter().flat_map(|text| text.split(SEPARATORS)).map(key).collect();
        let (all, is_numeric) = (pieces.len(), pieces.iter().all(|piece| number(piece).is_some()));
        pieces.sort();
        pieces.dedup();
        if pieces.len() == all && !is_numeric {
            return Ok(Kind::Single);
        }
        let may_be_decimal =
            is_numeric && distinct.iter().all(|text| number(&text.replace(',', ".")).is_some());
        if may_be_decimal {
            refuse!(
                "{}: {:?} may be a number or two labels. Say which with problem=regression or problem=multi.",
                examples.place(row),
                texts[row]
            );
        }
        Ok(Kind::Multi)
    }

    /// The place of the label `name`, in any letter case.
    pub fn index(&self, name: &str) -> Option<usize> {
        self.indices.get(&key(name)).copied()
    }

    /// How many of [`Self::values`] a row has.
    pub fn width(&self) -> usize {
        if self.kind == Kind::Multi { self.names.len() } else { 1 }
    }

    /// For each row: its class, or its number, or a 0 or 1 for each label.
    pub fn values(&self, examples: &Examples) -> Result<Vec<f32>> {
        let rows = examples.label_cells()?;
        let are_flags =
            flags_in_each(rows.clone().map(|cells| &cells[0])) == Some(self.names.len());
        let mut values = Vec::new();
        for (row, cells) in rows.enumerate() {
            let added = self.add_row(cells, are_flags, &mut values);
            added.map_err(|error| {
                error.reworded(|cause| format!("{}: {cause}", examples.place(row)))
            })?;
        }
        Ok(values)
    }

    fn add_row(&self, cells: &[Cell], are_flags: bool, values: &mut Vec<f32>) -> Result<()> {
        let class = |name: &str| match self.index(name) {
            Some(index) => Ok(index),
            None => {
                let (some, more) = (
                    &self.names[..self.names.len().min(20)],
                    if self.names.len() > 20 { " and more" } else { "" },
                );
                refuse!(
                    "the label {name:?} is not one of {some:?}{more}. Correct it, or remove the row."
                )
            }
        };
        match (self.kind, cells) {
            (Kind::Single, [Cell::Text(text)]) => values.push(class(text)? as f32),
            (Kind::Regression, [Cell::Text(text)]) => {
                match number(&text.replace(',', ".")).filter(|number| number.abs() < 1e15) {
                    Some(number) => values.push(number as f32),
                    None => refuse!(
                        "the label {text:?} is not a number. Correct it, or remove the row."
                    ),
                }
            }
            (Kind::Multi, [cell]) if !are_flags => {
                let start = values.len();
                values.resize(start + self.names.len(), 0.0);
                for name in items(cell) {
                    values[start + class(name)?] = 1.0;
                }
            }
            (Kind::Multi, cells) => {
                let texts: Vec<_> = cells.iter().flat_map(items).collect();
                match texts
                    .iter()
                    .map(|text| flag(text))
                    .collect::<Option<Vec<_>>>()
                    .filter(|flags| flags.len() == self.names.len())
                {
                    Some(flags) => values.extend(flags),
                    None => refuse!(
                        "the labels are {texts:?}. Give a 0 or 1 for each of the {}.",
                        self.names.len()
                    ),
                }
            }
            _ => refuse!("the row has several labels. Set problem=multi, or give it one."),
        }
        Ok(())
    }
}

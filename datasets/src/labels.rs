//! What a column of labels means.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kiln_hub::{Result, refuse};
use unicode_normalization::UnicodeNormalization;

use crate::Examples;
use crate::examples::plain;
use crate::table::Cell;

const MOST_LABELS: usize = 10_000;
/// How programs write that a number is missing.
const MISSING: [&str; 5] = ["na", "n/a", "#n/a", "nan", "null"];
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

/// What two spellings of one label share: `Spam. ` is `spam`, `1.0` is `1`, and an accent or a wide
/// letter is the same however it is encoded.
fn key(name: &str) -> String {
    let name: String = name.trim().nfkc().collect();
    let word = name.strip_suffix('.').filter(|word| word.ends_with(char::is_alphabetic));
    number(&name).filter(|number| number.abs() < 1e15).map_or_else(
        || word.unwrap_or(&name).to_lowercase().replace(' ', "_"),
        |number| number.to_string(),
    )
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// What is between the brackets, if `text` is a list as Python or NumPy prints it.
fn listed(text: &str) -> Option<&str> {
    let text = text.trim();
    let tuple = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let tuple =
        tuple.filter(|items| items.is_empty() || items.starts_with('\'') || items.contains(','));
    tuple.or_else(|| text.strip_prefix('[')?.strip_suffix(']'))
}

/// The labels in a cell that may have several: `a|b`, `a; b`, `a,b`, `['a', 'b']` or `[0 1]`.
fn items(cell: &Cell) -> Vec<&str> {
    let text = match cell {
        Cell::List(items) => return items.iter().map(|item| item.trim()).collect(),
        Cell::Text(text) => text,
    };
    let inner = listed(text).unwrap_or(text).trim();
    let quote =
        inner.chars().next().filter(|first| listed(text).is_some() && ['\'', '"'].contains(first));
    let items: Vec<_> =
        match (quote, SEPARATORS.into_iter().find(|&separator| inner.contains(separator))) {
            (Some(quote), _) => inner.split(quote).skip(1).step_by(2).collect(),
            (None, Some(separator)) => inner.split(separator).collect(),
            (None, None)
                if inner
                    .split_whitespace()
                    .all(|item| number(item).or(flag(item).map(f64::from)).is_some()) =>
            {
                inner.split_whitespace().collect()
            }
            (None, None) => vec![inner],
        };
    items.into_iter().map(str::trim).filter(|item| !item.is_empty()).collect()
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

/// A comma is a decimal point only if some number shows that it does not group thousands.
fn check_commas(examples: &Examples) -> Result<()> {
    let with_comma = examples.label_cells()?.enumerate().filter_map(|(row, cells)| match cells {
        [Cell::Text(text)] => Some((row, text, text.trim().split_once(',')?)),
        _ => None,
    });
    let may_group = |(_, _, (whole, rest)): (_, _, (&str, &str))| {
        rest.len() == 3 && !whole.trim_start_matches('-').starts_with('0')
    };
    match with_comma.clone().next().filter(|_| with_comma.clone().all(may_group)) {
        Some((row, text, _)) => refuse!(
            "{}: the comma in {text:?} may be a decimal point or group thousands. Write numbers as 1234.5.",
            examples.place(row)
        ),
        None => Ok(()),
    }
}

/// Refuses a spreadsheet's row of totals, which would pass for an example.
fn check_totals(examples: &Examples) -> Result<()> {
    let numbers = examples.label_cells()?.map(|cells| match cells {
        [Cell::Text(text)] => number(&text.replace(',', ".")),
        _ => None,
    });
    let numbers: Vec<_> = numbers.collect::<Option<_>>().unwrap_or_default();
    let Some((last, others)) = numbers.split_last() else { return Ok(()) };
    let is_sum = (last - others.iter().sum::<f64>()).abs() <= 1e-4 * last.abs();
    if is_sum
        && !others.contains(last)
        && ["", "total", "totals", "grandtotal", "sum"]
            .contains(&&*plain(examples.texts()[others.len()].0))
        && others.len() > 1
    {
        refuse!(
            "{} is the sum of the rows above it. Remove that row.",
            examples.place(others.len())
        );
    }
    Ok(())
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
        let is_missing = |name: &String| MISSING.contains(&key(name).as_str());
        if names.iter().all(|name| number(name).is_some() || is_missing(name)) {
            names.retain(|name| !is_missing(name));
        }
        let order = |name: &String| number(name).unwrap_or(f64::INFINITY);
        names.sort_by(|a, b| order(a).total_cmp(&order(b)));
        Ok(Self::new(kind, names)?.by_name_only())
    }

    /// For an order that is kiln's own, in which a number in some table cannot mean a place.
    pub fn by_name_only(self) -> Self {
        Self { indices: self.names.iter().map(|name| key(name)).zip(0..).collect(), ..self }
    }

    /// Lists make several labels a row, and fractions a regression.
    pub fn kind_of(examples: &Examples) -> Result<Kind> {
        let mut texts = Vec::new();
        for cells in examples.label_cells()? {
            match cells {
                [Cell::Text(text)] if listed(text).is_none() => texts.push(text.trim()),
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
        if numbers.len() > 20.max(texts.len() / 2) {
            refuse!(
                "{} has {} different whole numbers in {} rows. Say what they are with problem=regression or problem=single.",
                examples.path().display(),
                numbers.len(),
                texts.len()
            );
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
        // No list of labels has 05, or one label twice.
        let is_no_list =
            |(whole, rest): (&str, &str)| whole == rest || rest.len() > 1 && rest.starts_with('0');
        if may_be_decimal
            && (plain(&examples.columns.label[0]).contains("score")
                || distinct.iter().filter_map(|text| text.split_once(',')).any(is_no_list))
        {
            return Ok(Kind::Regression);
        }
        if may_be_decimal {
            refuse!(
                "{}: {:?} may be a number or two labels. Say which with problem=regression or problem=multi.",
                examples.place(row),
                texts[row]
            );
        }
        let lists = distinct.iter().filter(|text| text.contains(SEPARATORS));
        let in_lists: BTreeSet<_> =
            lists.flat_map(|text| text.split(SEPARATORS)).map(key).collect();
        if !is_numeric && !distinct.iter().any(|text| in_lists.contains(&key(text))) {
            refuse!(
                "{}: {:?} may be one label or several. Say which with problem=single or problem=multi.",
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
        let columns = self.columns_in_order(examples)?;
        if self.kind == Kind::Regression {
            check_commas(examples)?;
        }
        check_totals(examples)?;
        let mut values = Vec::new();
        for (row, cells) in rows.enumerate() {
            let cells: Vec<_> = columns.iter().map(|&column| &cells[column]).collect();
            let added = self.add_row(&cells, are_flags, &mut values);
            added.map_err(|error| {
                error.reworded(|cause| format!("{}: {cause}", examples.place(row)))
            })?;
        }
        Ok(values)
    }

    /// Which column of flags is each label's. Columns that all have other names keep their order.
    fn columns_in_order(&self, examples: &Examples) -> Result<Vec<usize>> {
        let columns = &examples.columns.label;
        let mut order: Vec<_> = (0..columns.len()).collect();
        let known = columns.iter().filter_map(|name| self.index(name)).count();
        if known != 0 && known != columns.len() {
            refuse!(
                "label is {columns:?}, and the labels are {:?}. Name a column for each.",
                self.names
            );
        }
        order.sort_by_key(|&column| self.index(&columns[column]));
        Ok(order)
    }

    fn add_row(&self, cells: &[&Cell], are_flags: bool, values: &mut Vec<f32>) -> Result<()> {
        let class = |name: &str| match self.index(name) {
            Some(index) => Ok(index),
            None => {
                let are_names = self.names.iter().all(|name| number(name).is_none());
                let hint = if are_names && number(name).is_some() {
                    "; if numbers stand for these names, list the names in their order as labels="
                } else {
                    ""
                };
                let (some, more) = (
                    &self.names[..self.names.len().min(20)],
                    if self.names.len() > 20 { " and more" } else { "" },
                );
                refuse!(
                    "the label {name:?} is not one of {some:?}{more}. Correct it, or remove the row{hint}."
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
                let texts: Vec<_> = cells.iter().copied().flat_map(items).collect();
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

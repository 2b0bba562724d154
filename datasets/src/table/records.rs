//! Tables whose rows name their own cells: JSON and parquet.

use std::fs::File;
use std::path::Path;

use kiln_hub::{Error, Result, refuse};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::{Map, Value};

use super::{Cell, Choose, Row};

/// An object on each line, or one array of objects. Returns what its rows are counted in, too.
pub(super) fn json(text: &str, path: &Path, choose: Choose) -> Result<(&'static str, Vec<Row>)> {
    type Object = Map<String, Value>;
    let invalid = |line, cause: serde_json::Error| {
        let cause = cause.to_string();
        let cause = cause.split(" at line ").next().unwrap_or_default();
        Error::Input(format!(
            "{}, line {line}: {cause}. Put one JSON object on each line.",
            path.display()
        ))
    };
    let is_array = text.trim_start().starts_with('[');
    let objects: Box<dyn Iterator<Item = Result<(u64, Object)>>> = if is_array {
        let all: Vec<Object> =
            serde_json::from_str(text).map_err(|cause| invalid(cause.line() as u64, cause))?;
        Box::new((1..).zip(all).map(Ok))
    } else {
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        Box::new(lines.map(|(line, text)| {
            Ok((line, serde_json::from_str(text).map_err(|cause| invalid(line, cause))?))
        }))
    };

    let (counts, mut keys, mut rows) =
        (if is_array { "row" } else { "line" }, Vec::new(), Vec::new());
    for object in objects {
        let (line, object) = object?;
        if rows.is_empty() {
            let names: Vec<_> = object.keys().cloned().collect();
            keys = choose(&names)?.into_iter().map(|column| names[column].clone()).collect();
        }
        let plain = |value: &Value| match value {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        let cell = |key: &String| match object.get(key) {
            Some(Value::Array(items)) => Ok(Cell::List(items.iter().map(plain).collect())),
            Some(value) => Ok(Cell::Text(plain(value))),
            None => refuse!(
                "{}, {counts} {line} has no {key:?}. Give every object the same keys.",
                path.display()
            ),
        };
        rows.push(Row { line, cells: keys.iter().map(cell).collect::<Result<_>>()? });
    }
    Ok((counts, rows))
}

pub(super) fn parquet(path: &Path, choose: Choose) -> Result<Vec<Row>> {
    let damaged = |cause| Error::damaged(path, cause);
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let fields = reader.metadata().file_metadata().schema().get_fields();
    let chosen = choose(&fields.iter().map(|field| field.name().into()).collect::<Vec<_>>())?;
    let plain = |field: &Field| match field {
        Field::Str(text) => text.clone(),
        Field::Null => String::new(),
        other => other.to_string(),
    };
    let cell = |field: &Field| match field {
        Field::ListInternal(list) => Cell::List(list.elements().iter().map(plain).collect()),
        other => Cell::Text(plain(other)),
    };
    let row = |(line, row): (u64, parquet::errors::Result<parquet::record::Row>)| {
        let fields = row.map_err(damaged)?.into_columns();
        Ok(Row { line, cells: chosen.iter().map(|&column| cell(&fields[column].1)).collect() })
    };
    (1..).zip(reader.get_row_iter(None).map_err(damaged)?).map(row).collect()
}

//! Tables in text, with commas, semicolons, tabs or bars between their cells.

use std::path::Path;

use csv::{Reader, ReaderBuilder, StringRecord};
use kiln_hub::{Error, Result, refuse};

use super::{Cell, Choose, Hints, Row};

const SEPARATORS: [u8; 4] = *b"\t,;|";
/// How far down a header may be, under a title.
const LATEST_HEADER: usize = 20;

fn reader(text: &str, separator: u8, has_quotes: bool) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .quoting(has_quotes)
        .from_reader(text.as_bytes())
}

/// The offset, separator and names of the first line that has a known name. One such name is not
/// enough below a line that is as wide, because it is more likely a row's text.
fn find_header(text: &str, hints: &Hints) -> Option<(usize, u8, Vec<String>)> {
    let (mut offset, mut widest) = (0, 0);
    text.split_inclusive('\n').take(LATEST_HEADER).find_map(|line| {
        let (start, above) = (offset, widest);
        let splits = SEPARATORS.map(|separator| (start, separator, names(line, separator)));
        let filled =
            splits.iter().map(|(.., names)| names.iter().filter(|name| !name.is_empty()).count());
        (offset, widest) = (offset + line.len(), filled.fold(widest, usize::max));
        let fitting = splits.into_iter().filter(|(.., names)| {
            let known = names.iter().filter(|name| (hints.is_known)(name)).count();
            known > usize::from(names.len() <= above)
        });
        // A single column is read with commas.
        fitting.max_by_key(|(_, separator, names)| (names.len(), *separator == b','))
    })
}

fn names(line: &str, separator: u8) -> Vec<String> {
    let record = reader(line, separator, true).records().flatten().next().unwrap_or_default();
    record.iter().map(|name| name.trim().trim_matches('"').into()).collect()
}

/// Whether every cell that opens with a quotation mark closes with one, as in RFC 4180.
fn is_well_quoted(text: &str, separator: u8) -> bool {
    let ends_cell = |byte: u8| byte == separator || byte == b'\n' || byte == b'\r';
    let (mut bytes, mut is_at_start) = (text.bytes().peekable(), true);
    while let Some(byte) = bytes.next() {
        if byte == b'"' && is_at_start {
            loop {
                if bytes.find(|&byte| byte == b'"').is_none() {
                    return false;
                }
                if bytes.next_if_eq(&b'"').is_none() {
                    break;
                }
            }
            if !bytes.peek().copied().is_none_or(ends_cell) {
                return false;
            }
        }
        is_at_start = ends_cell(byte);
    }
    true
}

/// A `.txt` file with no header `is_plain`: it has a text on each line.
pub(super) fn read(
    text: &str,
    path: &Path,
    is_plain: bool,
    hints: &Hints,
    choose: Choose,
) -> Result<Vec<Row>> {
    let header = find_header(text, hints)
        .filter(|(start, _, names)| !is_plain || (*start == 0 && names.len() > 1));
    let has_header = header.is_some();
    let (start, separator, names) = match (header, hints.headless) {
        (Some(header), _) => header,
        (None, Some(names)) if !is_plain => {
            (0, b'\t', names.iter().map(|&name| name.into()).collect())
        }
        (None, _) if is_plain => {
            let chosen = choose(&["text".into()])?;
            let lines = (1..).zip(text.lines());
            return Ok(lines
                .map(|(line, text)| Row {
                    line,
                    cells: vec![Cell::Text(text.into()); chosen.len()],
                })
                .collect());
        }
        // The caller's message lists these.
        (None, _) => {
            let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
            let splits = SEPARATORS.map(|separator| (0, separator, names(first, separator)));
            splits.into_iter().max_by_key(|(.., names)| names.len()).unwrap_or_default()
        }
    };
    let chosen = choose(&names)?;
    let (above, body) = (text[..start].lines().count() as u64, &text[start..]);

    // Many TSV files have no quoting. Then a quotation mark is text, and a line is a row.
    let width_of = |line: &str| line.split('\t').count();
    let is_raw = separator == b'\t' && {
        let is_even = body.lines().all(|line| line.is_empty() || width_of(line) == names.len());
        let lines_close = || body.lines().all(|line| is_well_quoted(line, separator));
        hints.is_glue || !is_well_quoted(body, separator) || (is_even && !lines_close())
    };
    let (mut reader, mut record) = (reader(body, separator, !is_raw), StringRecord::new());
    let (mut rows, mut is_header) = (Vec::new(), has_header);
    let (mut line, mut end) = (above + 1, 0);
    while reader.read_record(&mut record).map_err(|cause| Error::damaged(path, cause))? {
        let source = &body[std::mem::replace(&mut end, reader.position().byte() as usize)..end];
        let breaks = |text: &str| text.bytes().filter(|&byte| byte == b'\n').count() as u64;
        let own = source.trim_start_matches(['\r', '\n']);
        let first_line = line + breaks(source) - breaks(own);
        line += breaks(source);
        if std::mem::take(&mut is_header)
            || (names.len() > 1 && record.iter().all(|cell| cell.trim().is_empty()))
        {
            continue;
        }
        let place = format_args!("{}, line {first_line}", path.display());
        if record.iter().any(|cell| cell.contains('\n')) && !is_well_quoted(own, separator) {
            refuse!(
                "{place}: a quotation mark opens a cell and is not closed. Close it, and double those inside the cell."
            );
        }
        let is_complete =
            record.len() >= names.len() || names[record.len()..].iter().all(String::is_empty);
        if !is_complete
            || chosen.iter().any(|&column| column >= record.len())
            || record.iter().skip(names.len()).any(|cell| !cell.is_empty())
        {
            let fix = match is_raw {
                true => "Give it a tab between each two, and none elsewhere.",
                false => "Put quotation marks around a text that has the separator in it.",
            };
            refuse!(
                "{place} has {} cells, and the table has {} columns. {fix}",
                record.len(),
                names.len()
            );
        }
        rows.push(Row {
            line: first_line,
            cells: chosen.iter().map(|&column| Cell::Text(record[column].into())).collect(),
        });
    }
    Ok(rows)
}

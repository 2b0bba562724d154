//! Reading and checking values. The `config` crate would quietly turn 2.7 into 3 and -1 into 0.

use std::fmt;

use toml::Value;

pub enum Kind {
    Text,
    Path,
    Flag,
    Choice(&'static [&'static str]),
    /// From the first to the second.
    Integer(i64, i64),
    /// From the first to below the second.
    Number(f64, f64),
    List(&'static Kind),
    AutoOr(&'static Kind),
}

impl Kind {
    /// `value` in this kind's own type, if it is one of this kind. Text is read as it would be
    /// after `key=`.
    pub fn checked(&self, value: &Value) -> Option<Value> {
        match (self, value) {
            // A recipe file has no shell to expand this, and some shells do not after `key=`.
            (Self::Path, Value::String(text)) if text == "~" || text.starts_with("~/") => {
                Some(format!("{}{}", std::env::home_dir()?.to_str()?, &text[1..]).into())
            }
            (Self::Text | Self::Path, Value::String(text)) => {
                (!text.is_empty()).then(|| value.clone())
            }
            (Self::Text, Value::Integer(number)) => Some(number.to_string().into()),
            (Self::Choice(choices), Value::String(text)) => choices
                .iter()
                .find(|choice| choice.eq_ignore_ascii_case(text.trim()))
                .map(|&choice| choice.into()),
            (Self::Flag, Value::String(text)) => {
                text.trim().to_lowercase().parse().ok().map(Value::Boolean)
            }
            (Self::Flag, Value::Boolean(_)) => Some(value.clone()),
            (Self::Integer(..) | Self::Number(..), Value::String(text)) => {
                let digits = text.trim().replace('_', "");
                self.checked(
                    &digits
                        .parse()
                        .map(Value::Integer)
                        .or_else(|_| digits.parse().map(Value::Float))
                        .ok()?,
                )
            }
            (Self::Integer(least, most), Value::Integer(number)) => {
                (least..=most).contains(&number).then(|| value.clone())
            }
            (Self::Integer(..), &Value::Float(number))
                if number.fract() == 0.0 && number.abs() < 1e15 =>
            {
                self.checked(&Value::Integer(number as i64))
            }
            (Self::Number(least, limit), Value::Float(number)) => {
                (least..limit).contains(&number).then(|| value.clone())
            }
            (Self::Number(..), &Value::Integer(number)) => {
                self.checked(&Value::Float(number as f64))
            }
            (Self::List(kind), Value::Array(items)) => {
                items.iter().map(|item| kind.checked(item)).collect::<Option<_>>().map(Value::Array)
            }
            (Self::List(_), Value::String(text)) => {
                let items = text.trim().trim_start_matches('[').trim_end_matches(']').trim();
                self.checked(&Value::Array(
                    items.split_terminator(',').map(|item| item.trim().into()).collect(),
                ))
            }
            (Self::AutoOr(kind), _) => {
                Self::Choice(&["auto"]).checked(value).or(kind.checked(value))
            }
            _ => None,
        }
    }
}

/// Completes "it must be".
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text => write!(f, "some text"),
            Self::Path => write!(f, "a path"),
            Self::Flag => write!(f, "true or false"),
            Self::Choice(choices) => write!(f, "one of {}", choices.join(", ")),
            Self::Integer(least, most) => write!(f, "a whole number from {least} to {most}"),
            Self::Number(least, limit) if *limit > 1e6 => {
                write!(f, "a number from {least:?} to below {limit:e}")
            }
            Self::Number(least, limit) if limit.next_down() == 1.0 => {
                write!(f, "a number from {least:?} to 1")
            }
            Self::Number(least, limit) => write!(f, "a number from {least:?} to below {limit}"),
            Self::List(kind) => write!(f, "a list with commas, each item {kind}"),
            Self::AutoOr(kind) => write!(f, "auto, or {kind}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_strictly() {
        let read =
            |kind: Kind, text: &str| kind.checked(&text.into()).map(|value| value.to_string());
        assert_eq!(read(Kind::Integer(0, 1 << 20), "2e5").unwrap(), "200000");
        assert_eq!(read(Kind::Number(0.0, 1.0), ".5").unwrap(), "0.5");
        assert_eq!(read(Kind::Flag, "True").unwrap(), "true");
        assert_eq!(read(Kind::Path, "2024").unwrap(), "\"2024\"");
        assert_eq!(read(Kind::List(&Kind::Integer(1, 9000)), "[2, 1_000]").unwrap(), "[2, 1000]");
        assert_eq!(read(Kind::List(&Kind::Flag), "[]").unwrap(), "[]");
        for text in ["2.7", "-1", "-1.0", "", "ten", "inf", "1,5", "99"] {
            assert_eq!(read(Kind::Integer(0, 10), text), None, "{text}");
        }
        for text in ["nan", "inf", "1", "-0.1", "0,5"] {
            assert_eq!(read(Kind::Number(0.0, 1.0), text), None, "{text}");
        }
    }
}

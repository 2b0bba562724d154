//! TensorBoard's event files: protocol buffers in TFRecord frames. The messages have only the fields
//! that kiln writes, under the numbers of TensorFlow's `event.proto` and `summary.proto`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use prost::Message;

#[derive(Clone, PartialEq, Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Clone, PartialEq, Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Clone, PartialEq, Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, because a plain field of zero would not be written.
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

#[derive(Clone, PartialEq, Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const START: SessionLog = SessionLog { status: 1 };

pub(crate) struct EventFile(File);

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl EventFile {
    /// A new file in `folder`. TensorBoard forgets what earlier files say of `first_step` and later.
    pub(crate) fn create(folder: &Path, first_step: usize) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // Files are read in the order of their names.
        let file = Self(File::create(folder.join(format!("events.out.tfevents.{:.6}", now())))?);
        file.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        file.write(Event {
            step: first_step as i64,
            session_log: Some(START),
            ..Event::default()
        })?;
        Ok(file)
    }

    pub(crate) fn add(
        &self,
        step: u64,
        scalars: impl Iterator<Item = (String, f64)>,
    ) -> io::Result<()> {
        let values =
            scalars.map(|(tag, value)| Scalar { tag, value: Some(value as f32) }).collect();
        self.write(Event {
            step: step as i64,
            summary: Some(Summary { values }),
            ..Event::default()
        })
    }

    fn write(&self, event: Event) -> io::Result<()> {
        let masked = |bytes: &[u8]| {
            crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        };
        let data = Event { wall_time: now(), ..event }.encode_to_vec();
        let len = (data.len() as u64).to_le_bytes();
        (&self.0).write_all(&[&len[..], &masked(&len), &data, &masked(&data)].concat())
    }
}

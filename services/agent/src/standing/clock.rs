//! The time that schedules go by. The machine's own clock may be wrong, and may be set.
//!
//! Once control has told the time, it is counted on from there, for as long as the machine stays up. After a reboot with
//! no server it is the machine's own, but never earlier than the last that was known.

use std::{cell::Cell, path::PathBuf};

use crate::supervisor::boot_id;

/// What the time was at some uptime. Both are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Anchor {
    uptime: i64,
    time: i64,
    is_from_control: bool,
}

impl Anchor {
    fn parse(text: &str, boot: &str, uptime: i64, floor: i64) -> Self {
        let fields: Vec<_> = text.split_whitespace().collect();
        let number = |index: usize| fields.get(index).and_then(|field| field.parse().ok());
        match (number(0), number(1), fields.get(2)) {
            (Some(then), Some(time), Some(saved)) if *saved == boot && then <= uptime => {
                Self { uptime: then, time, is_from_control: true }
            }
            (_, time, _) => Self { uptime, time: floor.max(time.unwrap_or_default()), is_from_control: false },
        }
    }

    fn at(self, uptime: i64, wall: i64) -> Self {
        let counted = self.time + (uptime - self.uptime);
        Self { uptime, time: if self.is_from_control { counted } else { counted.max(wall) }, ..self }
    }
}

pub struct Clock {
    file: PathBuf,
    anchor: Cell<Anchor>,
}

pub fn uptime_ms() -> i64 {
    outrigger_worker::clock::now().as_millis() as i64
}

impl Clock {
    /// `floor` is a time that has passed.
    pub fn open(file: PathBuf, floor: i64) -> Self {
        let saved = std::fs::read_to_string(&file).unwrap_or_default();
        Self { file, anchor: Anchor::parse(&saved, boot_id(), uptime_ms(), floor).into() }
    }

    /// In milliseconds since 1970.
    pub fn now(&self) -> i64 {
        let anchor = self.anchor.get().at(uptime_ms(), jiff::Timestamp::now().as_millisecond());
        self.anchor.set(anchor);
        anchor.time
    }

    pub fn is_from_control(&self) -> bool {
        self.anchor.get().is_from_control
    }

    /// Gives how far that has put it forward.
    pub fn set(&self, time: i64) -> i64 {
        let (before, uptime) = (self.now(), uptime_ms());
        self.anchor.set(Anchor { uptime, time, is_from_control: true });
        let _ = super::write_in_place(&self.file, &format!("{uptime:020} {time:020} {}\n", boot_id()));
        time - before
    }
}

#[cfg(test)]
mod tests {
    use super::Anchor;

    #[test]
    fn no_setting_of_the_machines_clock_takes_the_time_back() {
        // What was saved, the boot, and the machine's clock 5 ms after a start at an uptime of 100.
        for (saved, boot, wall, expected) in [
            ("40 5000 a", "a", 1, 5065),
            ("40 5000 a", "a", 99_999, 5065),
            ("40 5000 a", "b", 1, 5005),
            ("40 5000 a", "b", 99_999, 99_999),
            ("400 5000 a", "a", 1, 5005),
            ("40 2000 a", "b", 1, 3005),
            ("\0\0", "a", 4000, 4000),
        ] {
            assert_eq!(Anchor::parse(saved, boot, 100, 3000).at(105, wall).time, expected, "{saved:?} {boot} {wall}");
        }
    }
}

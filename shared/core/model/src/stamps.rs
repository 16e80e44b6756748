//! Times before the lines of a log.

use jiff::Timestamp;

/// For one stream of text, whose lines may come in pieces.
#[derive(Default)]
pub struct Stamps {
    is_within_line: bool,
}

impl Stamps {
    /// Gives the data with the time before each line that begins in it. Output that was stored with no time gets `-`.
    pub fn add(&mut self, written_ms: i64, data: &[u8]) -> Vec<u8> {
        let time = Timestamp::from_millisecond(written_ms).ok().filter(|_| written_ms > 0);
        let (stamp, mut stamped) = (time.map_or("- ".into(), |time| format!("{time:.3} ")), Vec::new());
        for line in data.split_inclusive(|byte| *byte == b'\n') {
            if !std::mem::replace(&mut self.is_within_line, !line.ends_with(b"\n")) {
                stamped.extend(stamp.as_bytes());
            }
            stamped.extend(line);
        }
        stamped
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_has_the_time_of_its_first_byte() {
        let mut stamps = super::Stamps::default();
        let text = [stamps.add(1000, b"a\nb"), stamps.add(2500, b"c\n\n"), stamps.add(0, b"d")].concat();
        assert_eq!(text, b"1970-01-01T00:00:01.000Z a\n1970-01-01T00:00:01.000Z bc\n1970-01-01T00:00:02.500Z \n- d");
    }
}

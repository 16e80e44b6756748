//! Reads text as people's editors and shells save it. This crate is not public.

use std::{borrow::Cow, fs, io, path::Path};

/// UTF-8, or UTF-16 with a byte order mark, as PowerShell writes it. The mark is left out.
pub fn decode(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, encoding, true) => {
            let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().split('\n').count();
            let message = format!("line {line} is not {} text; save it as UTF-8", encoding.name());
            Err(io::Error::new(io::ErrorKind::InvalidData, message))
        }
    }
}

/// Text that came as a string, such as a field of JSON, without the byte order mark of the file that it was pasted from.
pub fn unmarked(text: &str) -> Cow<'_, str> {
    lossy(text.as_bytes())
}

/// As [`decode`], with U+FFFD for what is no text.
pub fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// The same as a stream of UTF-8, for what may be too large to hold.
pub fn reader(bytes: impl io::Read) -> impl io::BufRead {
    io::BufReader::new(encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes))
}

/// A file's text, as [`decode`] gives it.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    Ok(decode(&fs::read(path)?)?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let marked = || "\u{feff}név: 1\n".encode_utf16();
        let little: Vec<_> = marked().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = marked().flat_map(u16::to_be_bytes).collect();
        for saved in [&little[..], &big, "\u{feff}név: 1\n".as_bytes(), "név: 1\n".as_bytes()] {
            assert_eq!(decode(saved).unwrap(), "név: 1\n");
            assert_eq!(io::read_to_string(reader(saved)).unwrap(), "név: 1\n");
        }
    }

    #[test]
    fn bytes_that_are_no_text_are_refused_with_their_line() {
        assert_eq!(decode(b"a\nn\xe9v").unwrap_err().to_string(), "line 2 is not UTF-8 text; save it as UTF-8");
    }
}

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
        }
    }

    #[test]
    fn bytes_that_are_no_text_are_refused_with_their_line() {
        assert_eq!(decode(b"a\nn\xe9v").unwrap_err().to_string(), "line 2 is not UTF-8 text; save it as UTF-8");
    }
}

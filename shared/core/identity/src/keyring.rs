//! The file format of peppers and keys: 32 bytes in hex on each line, with the one in use first.

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};

use crate::{Error, sha256};

/// Reads a ring of one key or more. Blank lines and those that start with `#` are passed over.
pub fn parse(text: &str) -> Result<Vec<[u8; 32]>, Error> {
    let lines = text.lines().map(str::trim).zip(1..);
    let keys = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).map(|(line, number)| {
        let key = HEXLOWER_PERMISSIVE.decode(line.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
        key.ok_or_else(|| {
            Error::new(format!("line {number} is not 32 bytes in hex; make one with `openssl rand -hex 32`"))
        })
    });
    let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
    if keys.is_empty() {
        return Err(Error::new("it holds no key; make one with `openssl rand -hex 32`"));
    }
    Ok(keys)
}

/// Names a key without giving it away.
pub fn id(key: &[u8; 32]) -> String {
    HEXLOWER.encode(&sha256(&[b"outrigger key id\0", &key[..]].concat())[..4])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_as_people_save_it_reads_the_same() {
        let text = format!("# new\r\n{}\r\n\r\n {} \r\n", "AB".repeat(32), "01".repeat(32));
        assert_eq!(parse(&text), Ok(vec![[0xab; 32], [1; 32]]));
    }

    #[test]
    fn a_short_key_is_refused_by_line_and_not_shown() {
        let error = parse(&format!("{}\n{}", "01".repeat(32), "cafe".repeat(15))).unwrap_err().to_string();
        assert!(error.starts_with("line 2 is not 32 bytes") && !error.contains("cafe"), "{error}");
        assert!(parse("\n# none\n").is_err());
    }
}

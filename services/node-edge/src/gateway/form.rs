//! A request to a model that is a form with files. It is written anew, so that no origin can read another model in it.

use std::convert::Infallible;

use bytes::Bytes;

use super::prompt::{MAX_FIELDS, Prompt, Template};

/// Some origins take a part's name in ways of their own, unless it is plain.
fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.[]".contains(&byte))
}

/// Gives the prompt, and its new `Content-Type`.
pub async fn parse(body: Bytes, kind: &str) -> Result<(Prompt, String), String> {
    let unreadable = |_| "the body cannot be read as multipart/form-data".to_owned();
    let whole = futures::stream::iter([Ok::<_, Infallible>(body)]);
    let mut parts = multer::Multipart::new(whole, multer::parse_boundary(kind).map_err(unreadable)?);
    let (boundary, mut model, mut after) = (uuid::Uuid::new_v4().simple().to_string(), None, Vec::new());
    let head = |name: &str| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"");
    while let Some(part) = parts.next_field().await.map_err(unreadable)? {
        let name =
            part.name().filter(|name| is_plain(name)).ok_or("each part of the form needs a plain name")?.to_owned();
        if part.index() == MAX_FIELDS {
            return Err("the form has more than 1024 parts".into());
        } else if name.eq_ignore_ascii_case("model") {
            let text = String::from_utf8(part.bytes().await.map_err(unreadable)?.into())
                .map_err(|_| "the model must be text")?;
            if name != "model" || model.replace(text).is_some() {
                return Err("give model once, in lower case".into());
            }
            continue;
        }
        let is_unsafe = |letter: char| letter.is_control() || "\"\\;=".contains(letter);
        let file = part.file_name().map(|file| format!("; filename=\"{}\"", file.replace(is_unsafe, "_")));
        let kind = part.content_type().map(|kind| format!("\r\nContent-Type: {kind}"));
        after.extend(
            format!("\r\n{}{}{}\r\n\r\n", head(&name), file.unwrap_or_default(), kind.unwrap_or_default()).bytes(),
        );
        after.extend_from_slice(&part.bytes().await.map_err(unreadable)?);
    }
    after.extend(format!("\r\n--{boundary}--\r\n").bytes());
    let body = Template { before: (head("model") + "\r\n\r\n").into(), after: after.into(), is_json: false };
    let prompt = Prompt { model: model.ok_or("the form needs a model")?, body, ..Prompt::default() };
    Ok((prompt, format!("multipart/form-data; boundary={boundary}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIND: &str = "multipart/form-data; boundary=b";

    fn form(parts: &[(&str, &str)]) -> Bytes {
        let part =
            |(head, value): &(&str, &str)| format!("--b\r\nContent-Disposition: form-data; {head}\r\n\r\n{value}\r\n");
        (parts.iter().map(part).collect::<String>() + "--b--\r\n").into()
    }

    #[tokio::test]
    async fn a_form_has_one_model_which_can_be_replaced() {
        let (file, model) = (("name=file; filename=\"a; name=model.wav\"", "\r\n--x\0"), ("name=\"model\"", "a"));
        let (prompt, kind) = parse(form(&[file, model]), KIND).await.unwrap();
        let sent = prompt.body.with("other").concat();
        let expected = "filename=\"a_ name_model.wav\"\r\n\r\n\r\n--x\0\r\n--";
        assert!(prompt.model == "a" && String::from_utf8_lossy(&sent).contains(expected));
        assert_eq!(parse(sent.into(), &kind).await.unwrap().0.model, "other");
        for second in ["name=model", "name=\"MODEL\"", "name=\"mod%65l\"", "name*=UTF-8''model"] {
            assert!(parse(form(&[model, (second, "b")]), KIND).await.is_err(), "{second}");
        }
        assert!(parse(form(&[file]), KIND).await.is_err() && parse(form(&[model]).slice(..60), KIND).await.is_err());
    }
}

//! Chromium, driven through WebDriver. It resolves only names under localhost, so it reaches loopback alone.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Process, eventually, send, until};

pub struct Browser {
    session: String,
    /// Chromium ends with it, since they speak through a pipe.
    _driver: Process,
    _profile: TempDir,
}

async fn post(url: &str, body: Value) -> Value {
    let reply = send(http::Request::post(url), body.to_string()).await.expect("chromedriver answers");
    serde_json::from_slice::<Value>(&reply.body).expect("JSON")["value"].take()
}

impl Browser {
    pub async fn start() -> Self {
        let profile = TempDir::new().expect("a temporary directory");
        let mut driver = Process::start(Command::new("chromedriver").arg("--port=0").env("TMPDIR", profile.path()));
        driver.printed("successfully on port").await;
        let said = driver.stdout();
        let port = said.trim_end_matches(['.', '\n']).rsplit(' ').next().expect("a port");
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--remote-debugging-pipe",
            "--window-size=1280,900",
            "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let url = format!("http://127.0.0.1:{port}/session");
        let made = post(&url, json!({"capabilities": {"alwaysMatch": wanted}})).await;
        let id = made["sessionId"].as_str().unwrap_or_else(|| panic!("Chromium did not start: {made}"));
        Self { session: format!("{url}/{id}"), _driver: driver, _profile: profile }
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value, Value> {
        let value = post(&format!("{}/{path}", self.session), body).await;
        if value["error"].is_string() { Err(value) } else { Ok(value) }
    }

    pub async fn open(&self, url: &str) {
        self.call("url", json!({"url": url})).await.expect("a page");
    }

    /// The value of a JavaScript expression, which may await.
    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = format!("return (async () => {expression})()");
        self.call("execute/sync", json!({"script": script, "args": []})).await.expect("a value")
    }

    /// The text of each element that a CSS selector matches.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})].map((element) => element.textContent)", json!(selector));
        serde_json::from_value(self.evaluate(&all).await).expect("texts")
    }

    /// Waits until an element that a CSS selector matches holds this text.
    pub async fn shows(&self, selector: &str, text: &str) {
        until(&format!("{selector} shows {text:?}"), async || {
            self.texts(selector).await.iter().any(|it| it.contains(text))
        })
        .await;
    }

    /// Waits until there is such an element, and a user could do this with it.
    async fn act(&self, xpath: &str, action: &str, body: Value) {
        eventually(&format!("{xpath} takes a {action}"), async || {
            let found = self.call("element", json!({"using": "xpath", "value": xpath})).await.ok()?;
            let id = found.as_object()?.values().next()?.as_str()?;
            self.call(&format!("element/{id}/{action}"), body.clone()).await.ok()
        })
        .await;
    }

    /// Clicks the last button or link with this text, which is the dialog's if one is open.
    pub async fn click(&self, text: &str) {
        self.act(&format!("(//button|//a)[normalize-space()='{text}'][last()]"), "click", json!({})).await;
    }

    /// Types into the last field of this name, in place of what it holds.
    pub async fn fill(&self, name: &str, text: &str) {
        let xpath = format!("(//*[@name='{name}'])[last()]");
        self.act(&xpath, "clear", json!({})).await;
        self.act(&xpath, "value", json!({"text": text})).await;
    }

    /// Checks that no script threw, and that the page's policy blocked nothing.
    pub async fn had_no_errors(&self) {
        let log = self.call("se/log", json!({"type": "browser"})).await.expect("the log");
        let errors: Vec<_> =
            log.as_array().into_iter().flatten().filter(|entry| entry["source"] != "network").collect();
        assert!(errors.is_empty(), "{errors:#?}");
    }
}

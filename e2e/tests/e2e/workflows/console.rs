//! Workflows in the console, in Chromium.

use std::fs;

use outrigger_client::Kind;
use outrigger_e2e::Stack;
use serde_json::json;

use crate::{console::signed_in, manifest};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[tokio::test]
async fn a_person_approves_a_step_reads_what_the_steps_made_and_retries_from_the_one_that_failed() {
    let stack = Stack::start().await;
    let (dumps, mended) = (stack.scratch("dumps"), stack.scratch("mended"));
    let dump = format!(
        r#"echo once >> {dumps}; echo dumped; printf rows > "$OUTRIGGER_ARTIFACTS/app.sql"
           echo "NOTE=$NOTE" >> "$OUTRIGGER_OUTPUT""#
    );
    let steps = json!([
        {"name": "dump", "script": dump},
        {"name": "check", "needs": ["dump"], "approval": {"message": format!("Store {MARKUP}?")}},
        {"name": "store", "needs": ["dump", "check"], "script": format!("test -e {mended} || {{ echo full; exit 3; }}")},
    ]);
    let spec = format!("parameters: {{NOTE: {{default: none}}}}, steps: {steps}");
    stack.apply(&manifest("Workflow", "name: backup", &spec)).await.ok();

    let browser = signed_in(&stack).await;
    // WebDriver finds no link by its text inside an SVG.
    let choose = async |step: &str| {
        let click = "dispatchEvent(new MouseEvent('click', {cancelable: true}))";
        browser.evaluate(&format!("document.querySelector('.graph [data-id={step}]').{click}")).await;
        browser.shows("h2", &format!("Step {step}")).await;
    };
    browser.click("Workflows").await;
    browser.click("backup").await;
    browser.shows(".graph [data-id=check]", "approval").await;
    browser.click("Run now").await;
    browser.fill("parameter:NOTE", MARKUP).await;
    browser.click("Run").await;
    browser.shows(".graph [data-id=check]", "Waiting").await;
    let first = browser.texts("h1").await.remove(0);

    browser.click("Overview").await;
    browser.shows(".attention", &format!("Store {MARKUP}?")).await;
    browser.evaluate("document.querySelector('.attention a[href$=\"step=check\"]').click()").await;
    browser.click("Approve").await;
    browser.fill("comment", "looks whole").await;
    browser.click("Approve").await;
    browser.shows(".reason", "looks whole").await;
    browser.shows(".title", "Failed").await;

    choose("store").await;
    browser.shows(".row", "full").await;
    choose("dump").await;
    browser.shows(".row", "dumped").await;
    browser.shows("td[data-name=Value]", MARKUP).await;
    browser.shows("td[data-name=File]", "dump/app.sql").await;
    // The page keeps what it would hand to the browser's downloads, so that no file is left behind.
    let download = "new Promise((resolve) => {
        URL.createObjectURL = (blob) => (resolve(blob.text()), '');
        HTMLAnchorElement.prototype.click = () => {};
        document.querySelector('td button').click();
    })";
    assert_eq!(browser.evaluate(download).await, "rows");

    fs::write(mended, "").unwrap();
    browser.click("Retry from the failed step").await;
    browser.shows(".title", "Succeeded").await;
    browser.shows(".graph [data-id=dump]", "kept").await;
    browser.shows(".facts", &first).await;
    stack.reaches(Kind::Run, &browser.texts("h1").await[0], "Succeeded").await;
    assert_eq!(fs::read_to_string(dumps).unwrap(), "once\n");
    browser.had_no_errors().await;
}

//! The console with a long history and a long log. The times are taken in the page.

use anyhow::Context;
use outrigger_client::Kind;
use outrigger_e2e::{Browser, Stack};

use crate::{growth::copy_first_run, report::Report};

/// 500,000 lines of 100 bytes, with colour.
const LONG_LOG: &str =
    r#"awk 'BEGIN { for (n = 1; n <= 500000; n++) printf "\033[32mline\033[0m %06d %078d\n", n, 0 }'"#;

/// The ms from a statement until the page has painted a text in an element.
async fn time(browser: &Browser, statement: &str, selector: &str, text: &str) -> anyhow::Result<f64> {
    let script = format!(
        "{{ const began = performance.now(); {statement};
            do await new Promise(requestAnimationFrame); while (!document.querySelector('{selector}')?.textContent.includes('{text}'));
            await new Promise((resolve) => setTimeout(resolve));
            return performance.now() - began; }}"
    );
    browser.evaluate(&script).await.as_f64().context("a time")
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (stack, browser) = (Stack::start().await, Browser::start().await);
    stack.cli(&["run", "--", "/bin/true"]).await.ok();
    copy_first_run(&stack, 100_000).await?;
    let run = stack.detach(&[], LONG_LOG).await;
    stack.reaches(Kind::Run, &run, "Succeeded").await;
    browser.open(&stack.fact("/console")).await;
    browser.shows("h1", "Overview").await;

    let open = |page: &str| format!("location.hash = '#/{page}'");
    let search = "const box = document.querySelector('[name=search]'); box.value = 'line 499999'; box.dispatchEvent(new Event('input'))";
    for _ in 0..rounds {
        for (work, statement, selector, text) in [
            ("The runs page, with 100,000 runs", &*open("runs"), "main table", &*run),
            ("A filter that none of them matches", &open("runs?phase=Lost"), ".empty", "No run matches"),
            ("A log of 50 MB, to its last line", &open(&format!("runs/{run}")), ".screen", "line 500000"),
            ("Scrolling to its start", "document.querySelector('.screen').scrollTop = 0", ".screen", "line 000001"),
            ("Searching all of it", search, ".found", "1 of 1"),
        ] {
            report.of(work, "ms").is(time(&browser, statement, selector, text).await?);
        }
    }
    browser.had_no_errors().await;
    Ok(())
}

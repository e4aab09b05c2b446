//! `amqplug cutover`

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ArgGroup;

use super::ControlArgs;
use super::table::{print, table};
use crate::admin::control::Request;
use crate::admin::cutover::{Order, Report, Stage};
use crate::logging::{escape, json_text};

const POLL: Duration = Duration::from_millis(200);
/// Between two lines of progress at the same stage.
const LINE_GAP: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(group(ArgGroup::new("where").args(["to", "undo"]).required(true)))]
pub struct Args {
    /// The vhost, by the name that the broker has for it
    vhost: String,

    /// The group to move it to
    #[arg(long, value_name = "GROUP")]
    to: Option<String>,

    /// Move it back to the group that it came from
    #[arg(long)]
    undo: bool,

    /// Check the other group and say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Do not wait for empty queues, replies or transactions; the proxy carries over what it can
    #[arg(long)]
    now: bool,

    /// Go on in spite of the problems that the checks find
    #[arg(long)]
    force: bool,

    /// Also carry over the messages of this queue, which no connected client names; repeat it for more
    #[arg(long = "queue", value_name = "NAME")]
    queues: Vec<String>,

    /// Return once the cutover has begun; `amqplug status` shows how far it is
    #[arg(long)]
    detach: bool,

    #[command(flatten)]
    control: ControlArgs,
}

pub fn run(Args { vhost, to, dry_run, now, force, queues, detach, control, .. }: Args) -> Result<()> {
    let show = |report: &Report, text: String| {
        print(&if control.json { json_text(&serde_json::to_value(report)?) + "\n" } else { text })
    };
    let mut report: Report =
        control.fetch(Request::Cutover(Order { vhost, to, dry_run, now, force, queues: queues.clone() }))?;
    show(&report, plan(&report))?;
    if report.stage == Stage::Planned && !report.problems.is_empty() {
        bail!("no client was moved; mend the problems above, or add --force");
    }
    if dry_run || detach {
        return Ok(());
    }
    let mut shown = (Instant::now(), Stage::Planned, String::new());
    while report.stage != Stage::Done {
        std::thread::sleep(POLL);
        let all: Vec<Report> = control.fetch(Request::Cutovers)?;
        let same = all.into_iter().find(|it| (&it.vhost, &it.to) == (&report.vhost, &report.to));
        report = same
            .context("the cutover was undone, or ended by a reload or a restart; see `amqplug events --kind move`")?;
        let line = report.progress();
        if line != shown.2 && (report.stage != shown.1 || shown.0.elapsed() >= LINE_GAP) {
            show(&report, lines([line.clone()]))?;
            shown = (Instant::now(), report.stage, line);
        }
    }
    if !control.json {
        print(&ending(&report))?;
    }
    ensure!(report.queues.iter().all(|queue| queue.problem.is_none()), "messages are left on {}", report.from);
    let failures = [report.missing_queues(&queues), report.failures].concat();
    ensure!(failures.is_empty(), "the clients have moved, but {}", failures.join("; "));
    Ok(())
}

fn lines(texts: impl IntoIterator<Item = String>) -> String {
    texts.into_iter().map(|text| format!("{}\n", escape(&text))).collect()
}

fn plan(report: &Report) -> String {
    let Report { vhost, from, to, publishers, consumers, declared, .. } = report;
    if report.stage == Stage::Done {
        return String::new();
    }
    let is_planned = report.stage == Stage::Planned;
    let order = match report.together {
        true => {
            "Clients have exclusive, auto-delete or expiring queues, so all move together once the old queues are empty."
        }
        false => "Publishers move first, and consumers once they have emptied the old queues.",
    };
    let head = [
        format!(
            "vhost {vhost:?} from {from} to {to}: {} publishers and {} consumers to move",
            publishers.old, consumers.old
        ),
        format!(
            "{declared} exchanges, queues and bindings {} on {to}.",
            if is_planned { "to declare" } else { "declared" }
        ),
        order.into(),
        format!(
            "Users tried on {to}: {}. A user that is not connected now is not tried.",
            report.users.iter().map(|user| format!("{user:?}")).collect::<Vec<_>>().join(", ")
        ),
    ];
    let rows = report.queues.iter().map(|it| [it.name.clone(), it.messages.to_string(), it.consumers.to_string()]);
    let queues = if report.queues.is_empty() { String::new() } else { table(["QUEUE", "READY", "CONSUMERS"], rows) };
    let warnings = report.warnings.iter().map(|it| format!("warning: {it}"));
    let problems = report.problems.iter().map(|it| format!("problem: {it}"));
    let last = match report.stage {
        Stage::Planned if report.problems.is_empty() => Some("Dry run: nothing was changed.".into()),
        Stage::Planned | Stage::Done => None,
        _ => Some("The proxy goes on with the cutover if you stop this command.".into()),
    };
    lines(head) + &queues + &lines(warnings.chain(problems).chain(last))
}

fn ending(Report { vhost, from, to, carried, queues, configured, .. }: &Report) -> String {
    let left = queues.iter().filter_map(|queue| {
        let why = queue.problem.as_ref()?;
        Some(format!("problem: messages stay in the queue {:?} on {from}: {why}", queue.name))
    });
    let carried =
        (*carried > 0).then(|| format!("The proxy carried {carried} messages over that no consumer was left for."));
    let route = [
        format!("A restart would send the vhost back to {from}. Make this its first route, and reload:"),
        String::new(),
        "[[route]]".into(),
        format!("vhost = {}", toml::Value::from(&**vhost)),
        format!("group = {}", toml::Value::from(&**to)),
    ];
    let head = format!("The vhost {vhost:?} is on {to}.");
    let others = format!(
        "The proxy knows of {} queues on {from}. Before you stop it, look there for others with `rabbitmqctl list_queues`.",
        queues.len()
    );
    lines(
        [head].into_iter().chain(carried).chain(left).chain([others]).chain(route.into_iter().filter(|_| !configured)),
    )
}

use super::{ConfigFlag, JsonFlag, columns};
use crate::dev::rehearsal::{Asker, Question, Report};
use crate::dev::who::Who;
use crate::identity::jws::Jws;
use crate::identity::{Binding, Unverified};

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    config: ConfigFlag,
    /// Also show the document that policy knows as `input`
    #[arg(long)]
    input: bool,
    #[command(flatten)]
    output: JsonFlag,
    #[command(flatten)]
    question: Question,
    #[command(flatten)]
    caller: CallerFlags,
}

#[derive(clap::Args)]
pub struct CallerFlags {
    #[command(flatten)]
    who: Who,
    /// What its token is bound to: none, dpop, mtls or dpop+mtls [default: dpop]
    #[arg(long, value_parser = |word: &str| Binding::from_word(word).ok_or("use none, dpop, mtls or dpop+mtls"))]
    binding: Option<Binding>,
    /// Take the caller from a real token's claims. Its signature is not checked.
    #[arg(long, conflicts_with_all = ["Who", "binding"])]
    token: Option<String>,
}

/// What an [`Asker`] borrows from.
pub struct Described<'a>(Who, Option<Jws<'a>>);

impl CallerFlags {
    pub fn is_given(&self) -> bool {
        self.who != Who::default() || self.token.is_some()
    }

    pub fn read(&self) -> Result<Described<'_>, String> {
        let token = self.token.as_deref().map(|token| Jws::split(token.trim())).transpose();
        let token = token.map_err(|cause| format!("the token is not a JWT: {cause}"))?;
        Ok(Described(Who { binding: self.binding, ..self.who.clone() }, token))
    }
}

impl Described<'_> {
    pub fn asker(&self) -> Asker<'_> {
        self.1
            .as_ref()
            .map_or(Asker::Described(&self.0), |jws| Asker::Token(Unverified::Token(jws)))
    }
}

impl Explain {
    pub async fn run(mut self) -> Result<bool, String> {
        // An OPA-Envoy policy reads the token from its header.
        let is_authorization =
            |line: &String| line.to_ascii_lowercase().starts_with("authorization:");
        if let Some(token) = &self.caller.token
            && !self.question.headers.iter().any(is_authorization)
        {
            self.question.headers.push(format!("authorization: Bearer {}", token.trim()));
        }
        let report = self
            .question
            .rehearse(self.config.load_with_bundle().await?, self.caller.read()?.asker())
            .await?;
        self.output.print(&report, || {
            let input = report
                .policy_input
                .as_ref()
                .filter(|_| self.input)
                .map(|input| format!("input = {input:#}\n\n"));
            input.unwrap_or_default() + &text(&report)
        });
        Ok(report.allowed)
    }
}

fn text(report: &Report) -> String {
    let row = |(index, step): (usize, &crate::dev::rehearsal::StepReport)| {
        vec![
            format!("{} {}", index + 1, step.step),
            if step.passed { "ok" } else { "REFUSED" }.to_owned(),
            step.detail.clone(),
        ]
    };
    let steps = columns(&report.steps.iter().enumerate().map(row).collect::<Vec<_>>());
    let verdict = match (report.allowed, report.reason) {
        (_, None) => "allow".to_owned(),
        (true, Some(reason)) => {
            format!("allow, since this is not enforced; it would be refused with {reason}")
        }
        (false, Some(reason)) => format!("deny, with {reason}"),
    };
    let remedy =
        report.remedy.as_ref().map(|remedy| format!("\nto allow it: {remedy}")).unwrap_or_default();
    format!("{}\n{steps}\n\nverdict: {verdict}{remedy}", report.server)
}

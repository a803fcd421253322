//! `halyard run`. The launcher behind it has its own tests.

use halyard_tests::Run;

use crate::halyard;

#[test]
fn every_rank_starts_with_its_number_and_the_program_s_own_options() {
    let script = "echo $HALYARD_RANK/$HALYARD_SIZE $1";
    let output = halyard("run -n 3 sh -c").args([script, "sh", "--pin"]).run().succeeded();
    let mut lines: Vec<_> = output.stdout.lines().collect();
    lines.sort();
    assert_eq!(lines, ["0/3 --pin", "1/3 --pin", "2/3 --pin"]);
}

#[test]
fn failing_rank_gives_the_job_its_status() {
    assert_eq!(halyard("run -n 2 sh -c").arg("exit 7").run().status.code(), Some(7));
}

#[test]
fn bad_setting_fails_once_before_any_rank_starts() {
    let output = halyard("run -n 4 echo started").env("HALYARD_LOG", "loud").run();
    let output = output.failed_with("HALYARD_LOG: bad value \"loud\"");
    assert_eq!((&*output.stdout, output.stderr.lines().count()), ("", 1));
}

//! What mpirun or srun has told this process.

/// Open MPI, then MPICH and its relatives, then srun. Under mpirun, srun's are those of its daemons.
const SIZES: [&str; 4] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
/// For launchers that give no size.
const RANKS: [&str; 4] = ["PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"];
/// Slurm numbers the batch script and its other steps of its own from here on.
const SPECIAL_STEPS: usize = 0xffff_fff0;

/// The fewest processes that the launcher can have started, and the variable that shows that.
pub(super) struct Launch {
    pub tasks: usize,
    pub sign: String,
}

impl Launch {
    /// `None` for a process that nobody launched, or that is known to be alone.
    pub fn from_env() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.trim().parse::<usize>().ok();
        let first = |names: &[&'static str]| names.iter().find_map(|&it| Some((it, number(it)?)));
        let launch = |(name, value), tasks| Self { tasks, sign: format!("{name} is {value}") };
        // A batch script has the job's number of tasks too, but is one process.
        let is_step =
            first(&["SLURM_STEP_ID", "SLURM_STEPID"]).is_some_and(|it| it.1 < SPECIAL_STEPS);
        if let Some(size) = first(&SIZES).or(first(&["SLURM_NTASKS"]).filter(|_| is_step)) {
            return (size.1 > 1).then(|| launch(size, size.1));
        }
        let rank = first(&RANKS).filter(|&it| it != ("SLURM_PROCID", 0))?;
        Some(launch(rank, rank.1.saturating_add(1)))
    }
}

from dataclasses import dataclass

from fedspan import CustomAnalysis, PerSite, Reply, site_step


@dataclass(frozen=True)
class SiteMeans:
    @site_step(sends={"mean": PerSite(required=True)})
    def means(self, cohort):
        means = cohort.totals(cohort.rows["X"][:, 0]) / cohort.sizes
        return Reply(facts=dict(zip(cohort.names, means.tolist(), strict=True)))


@dataclass
class NeedsEachSite(CustomAnalysis):
    def compute(self, federation):
        return {"largest": max(federation.facts(SiteMeans().means).values())}

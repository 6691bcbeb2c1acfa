package adminapi

// SurveyBackups takes a backup.SurveyRequest, and gives a backup.Survey. Only a server that has the target answers.
const SurveyBackups Method = "SurveyBackups"
